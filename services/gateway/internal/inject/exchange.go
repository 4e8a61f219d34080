package inject

import (
	"context"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/pquerna/otp/totp"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/gateway/internal/inject/scrub"
)

// Exchange is one request and its response.
type Exchange struct {
	session  *Session
	view     *view
	req      *http.Request
	target   target
	values   map[*grant]string // What was put in for each secret.
	secrets  []string
	first    []*scrub.Needle // Looked for however long the response lasts.
	login    *login          // Set if the response's cookies are to be held.
	scrubber *scrub.Scrubber // Nil if the host has nothing to give away.
}

// Prepare puts secrets into a request that the policy has allowed, and that is
// about to be sent, over verified TLS if its scheme is https. An error is a *Refusal.
func (s *Session) Prepare(req *http.Request, headers ...*coppicev1.HeaderRule) (*Exchange, error) {
	e := &Exchange{session: s, req: req, target: targetOf(req), values: map[*grant]string{}}
	if e.view = s.await(req.Context(), func(v *view) bool { return v.live }); !e.view.known {
		return nil, away() // Nor is it known what to take out of the response.
	}
	for _, rule := range headers {
		if err := e.setHeader(rule); err != nil {
			return nil, err
		}
	}
	var fields []field
	for _, g := range e.view.grants {
		for _, b := range g.GetBindings() {
			if !e.target.within(b) {
				continue
			}
			if name := b.GetFormField(); name != "" {
				fields = append(fields, field{name, g})
			} else if err := e.put(g, b); err != nil {
				return nil, err
			}
		}
	}
	filled, err := e.fillForm(fields)
	if err != nil {
		return nil, err
	}
	if slices.ContainsFunc(e.view.grants, (*grant).fillsForms) {
		if err := e.prepareLogin(filled); err != nil {
			return nil, err
		}
	}
	e.first = append(e.first, s.watchlist.needles(e.target.host)...)
	if len(e.first) > 0 || e.login != nil {
		e.scrubber = scrub.New(req, e.needles)
	}
	return e, nil
}

// Secrets names the secrets that the request carries, or whose login it does.
func (e *Exchange) Secrets() []string { return e.secrets }

// Scrub takes secrets out of the response, and replaces its body with one that does
// the same. After an error, which is a *Refusal, the response must be dropped.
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

// needles are those from the start of the exchange, and any that have come since.
func (e *Exchange) needles() []*scrub.Needle {
	now := e.session.watchlist.needles(e.target.host)
	if len(now) <= len(e.first) && slices.Equal(now, newest(e.first, len(now))) {
		return e.first
	}
	all := slices.Clone(e.first)
	for _, needle := range now {
		if !slices.Contains(e.first, needle) {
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
	if !e.view.live {
		return "", away()
	}
	if g.expired() {
		return "", expired(g)
	}
	if err := e.count(g); err != nil {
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

func (e *Exchange) count(g *grant) error {
	limit := g.GetRateLimit()
	if limit == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(e.req.Context(), patience)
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
		return away()
	}
}

// Lapsed says why the exchange must end, if a secret that it carried is not among
// those that the sandbox has now, or its host has been given one that the response is
// not searched for. A new value leaves it the same secret.
func (e *Exchange) Lapsed(ctx context.Context, now *Session) *Refusal {
	if e.scrubber == nil && len(e.session.watchlist.needles(e.target.host)) > 0 {
		return refuse(http.StatusForbidden, "secret-granted", "a secret has been bound to %s since the request began; send it again", e.target.host)
	}
	if len(e.secrets) == 0 {
		return nil
	}
	grants := now.known(ctx)
	for _, used := range e.view.grants {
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
