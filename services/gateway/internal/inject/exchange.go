package inject

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/pquerna/otp/totp"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/upstream"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/gateway/internal/inject/scrub"
)

// ErrNeedsNormalPath means that a request must be prepared again with its path normalised. It has not been
// changed.
var ErrNeedsNormalPath = errors.New("the path is not in normal form")

// Exchange is one request and its response.
type Exchange struct {
	session        *Session
	state          *grantState
	req            *http.Request
	target         target
	values         map[*grant]string // The value that was injected for each secret.
	secrets        []string
	initialNeedles []*scrub.Needle // Scrubbed for as long as the response lasts.
	login          *login          // Set if the response's cookies are to be held.
	scrubber       *scrub.Scrubber // Nil if the host knows no secret.
}

// Prepare injects secrets into a request that the policy has allowed. If its scheme is https, the caller
// must send it over verified TLS. Any error but ErrNeedsNormalPath is a *Refusal.
func (s *Session) Prepare(req *http.Request, headers ...*coppicev1.HeaderRule) (*Exchange, error) {
	e := &Exchange{session: s, req: req, target: targetOf(req), values: map[*grant]string{}}
	if e.state = s.await(req.Context(), func(v *grantState) bool { return v.live }); !e.state.known {
		return nil, unavailable() // Without the grants, the response could not be scrubbed either.
	}
	if err := e.checkPath(); err != nil {
		return nil, err
	}
	for _, rule := range headers {
		if err := e.setHeader(rule); err != nil {
			return nil, err
		}
	}
	var fields []field
	for _, g := range e.state.grants {
		for _, b := range g.GetBindings() {
			if !e.target.matches(b) {
				continue
			}
			if name := b.GetFormField(); name != "" {
				fields = append(fields, field{name, g})
			} else if err := e.inject(g, b); err != nil {
				return nil, err
			}
		}
	}
	filled, err := e.fillForm(fields)
	if err != nil {
		return nil, err
	}
	if slices.ContainsFunc(e.state.grants, (*grant).fillsForms) {
		if err := e.prepareLogin(filled); err != nil {
			return nil, err
		}
	}
	e.initialNeedles = append(e.initialNeedles, s.watchlist.needles(e.target.host)...)
	if len(e.initialNeedles) > 0 || e.login != nil {
		e.scrubber = scrub.New(req, e.needles)
	}
	return e, nil
}

// checkPath fails if the path is not in normal form, and a binding or a login goes by the host's paths.
func (e *Exchange) checkPath() error {
	judged := slices.ContainsFunc(e.state.grants, func(g *grant) bool { return slices.ContainsFunc(g.GetBindings(), e.target.pathMattersTo) })
	if !judged && slices.ContainsFunc(e.state.grants, (*grant).fillsForms) {
		state, redirected, err := e.session.jar.read(e.target.location())
		if err != nil {
			return err
		}
		judged = redirected || state.needs(e.target.host) != nil
	}
	if judged && !upstream.IsNormalPath(e.target.sentPath) {
		return ErrNeedsNormalPath
	}
	return nil
}

// Secrets names the secrets that the request carries, directly or through a login's cookies.
func (e *Exchange) Secrets() []string { return e.secrets }

// Scrub masks secrets in the response's headers, and wraps its body to do the same. After an error, which
// is a *Refusal, the response must be dropped.
func (e *Exchange) Scrub(resp *http.Response) error {
	if e.scrubber == nil {
		return nil
	}
	if e.login != nil {
		if err := e.holdCookies(resp); err != nil {
			return err
		}
	}
	if err := e.scrubber.Response(resp); err != nil {
		return refuse(http.StatusBadGateway, "response-not-inspectable",
			"%s knows a secret, and its response can't be checked for it: %s", e.target.host, e.mask(err.Error()))
	}
	return nil
}

// mask takes secrets out of a text that may quote the response.
func (e *Exchange) mask(text string) string { return scrub.Source(e.needles).Text(text) }

// needles returns the values to scrub: those from the start of the exchange, and any added since.
func (e *Exchange) needles() []*scrub.Needle {
	now := e.session.watchlist.needles(e.target.host)
	if len(now) <= len(e.initialNeedles) && slices.Equal(now, newest(e.initialNeedles, len(now))) {
		return e.initialNeedles
	}
	all := slices.Clone(e.initialNeedles)
	for _, needle := range now {
		if !slices.Contains(e.initialNeedles, needle) {
			all = append(all, needle)
		}
	}
	return all
}

// use returns what to send for a secret. A request is one use, however many
// positions it fills.
func (e *Exchange) use(g *grant) (string, error) {
	if value, ok := e.values[g]; ok {
		return value, nil
	}
	if !e.state.live {
		return "", unavailable()
	}
	if g.expired() {
		return "", expired(g)
	}
	if err := e.countUse(g); err != nil {
		return "", err
	}
	value := g.value
	if g.GetKind() == coppicev1.SecretKind_SECRET_KIND_TOTP {
		var err error
		// Sites show a seed in groups.
		if value, err = totp.GenerateCode(strings.Join(strings.Fields(value), ""), time.Now()); err != nil {
			return "", unfit(g, "is not a base32 seed")
		}
		e.session.watchlist.add("code/"+g.GetName(), value, g.hosts()...)
	}
	e.values[g] = value
	e.secrets = union(e.secrets, []string{g.GetName()})
	return value, nil
}

func (e *Exchange) countUse(g *grant) error {
	limit := g.GetRateLimit()
	if limit == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(e.req.Context(), serviceTimeout)
	defer cancel()
	_, err := e.session.clients.Grants.UseSecret(ctx, &credentialsv1.UseSecretRequest{
		Organisation: e.session.subject.GetOrganisation(), Name: g.GetName(), Scope: g.GetScope(),
	})
	switch status.Code(err) {
	case codes.OK:
		return nil
	case codes.ResourceExhausted:
		return refuse(http.StatusTooManyRequests, "secret-rate-limit", "the secret %s may be used %d times in %s; try again later",
			g.GetName(), limit.GetUses(), limit.GetPeriod().AsDuration())
	case codes.NotFound:
		return revoked(g)
	default:
		return unavailable()
	}
}

// CheckSecrets returns a refusal if the exchange must stop. That is so if a secret that it carried has
// been revoked or has expired, or if its host has been given a secret and the response is not being
// scrubbed. Rotating a secret's value does not stop it.
func (e *Exchange) CheckSecrets(ctx context.Context, now *Session) *Refusal {
	if e.scrubber == nil && len(e.session.watchlist.needles(e.target.host)) > 0 {
		return refuse(http.StatusForbidden, "secret-granted", "a secret has been bound to %s since the request began; send it again", e.target.host)
	}
	if len(e.secrets) == 0 {
		return nil
	}
	grants := now.knownGrants(ctx)
	for _, used := range e.state.grants {
		if !slices.Contains(e.secrets, used.GetName()) {
			continue
		}
		switch i := slices.IndexFunc(grants, func(g *grant) bool { return g.id() == used.id() }); {
		case i < 0:
			return revoked(used)
		case grants[i].expired():
			return expired(grants[i])
		}
	}
	return nil
}
