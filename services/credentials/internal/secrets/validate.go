package secrets

import (
	"bytes"
	"cmp"
	"encoding/base32"
	"path"
	"regexp"
	"slices"
	"strings"
	"time"
	"unicode"

	"golang.org/x/net/http/httpguts"
	"golang.org/x/net/publicsuffix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/placeholder"
	"github.com/coppice/coppice/internal/policy"
	"github.com/coppice/coppice/internal/upstream"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	// minValue keeps a value from occurring in a response by chance. Scrubbing it would corrupt the
	// response and reveal the value.
	minValue = 8
	maxValue = 16 << 10
	// minSeed is 80 bits, the shortest that providers hand out.
	minSeed = 10

	maxDescription = 16 << 10
	maxUses        = 1_000_000
	maxPeriod      = 366 * 24 * time.Hour
	httpPort       = 80
	httpsPort      = 443
)

var (
	addressPattern = regexp.MustCompile(`^[A-Za-z_]\w{0,63} (organisation|(project|user|session):\PC+)$`)
	// The last label must begin with a letter, which excludes every notation of an IP address.
	hostPattern = regexp.MustCompile(`^([a-z0-9_-]{1,63}\.)*[a-z][a-z0-9_-]{0,62}$`)

	// reservedNames are environment variables that a placeholder must not replace.
	reservedNames = []string{
		"PATH", "HOME", "USER", "LOGNAME", "SHELL", "TERM", "COPPICE_SESSION_ID",
		"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", "NODE_EXTRA_CA_CERTS", "DENO_CERT",
	}
)

func invalid(format string, args ...any) error {
	return status.Errorf(codes.InvalidArgument, format, args...)
}

// normalise checks a secret, and returns it with every default spelt out.
func normalise(given *coppicev1.Secret) (*coppicev1.Secret, error) {
	secret, limit := proto.CloneOf(given), given.GetRateLimit()
	switch {
	case !addressPattern.MatchString(address(secret.GetName(), secret.GetScope())):
		return nil, invalid("a secret needs a name fit for an environment variable, and a scope that names its project, user or session")
	case slices.Contains(reservedNames, secret.GetName()):
		return nil, invalid("a sandbox sets $%s itself, and a placeholder there would break its programs: choose another name, such as API_TOKEN", secret.GetName())
	case secret.GetUnbound() && len(secret.GetBindings()) > 0:
		return nil, invalid("a secret that is unbound has no bindings")
	case !secret.GetUnbound() && len(secret.GetBindings()) == 0:
		return nil, invalid("a secret needs a host that it may go to")
	case proto.Size(secret) > maxDescription:
		return nil, invalid("a secret's hosts, paths and labels take at most %d KiB: use wildcards, or several secrets", maxDescription>>10)
	case secret.GetExpireTime() != nil && (!secret.GetExpireTime().IsValid() || secret.GetExpireTime().AsTime().Before(time.Now())):
		return nil, invalid("the secret would have expired already: give a time in the future")
	case limit.GetUses() > maxUses || limit.GetPeriod().AsDuration() > maxPeriod:
		return nil, invalid("a rate limit has at most %d uses, in at most 366 days", maxUses)
	}
	secret.Kind, secret.Problem = cmp.Or(secret.GetKind(), coppicev1.SecretKind_SECRET_KIND_STATIC), ""
	if secret.GetScope().GetWithin() == nil {
		secret.Scope = nil
	}
	for _, binding := range secret.GetBindings() {
		if err := cmp.Or(normaliseHost(binding), normaliseRequests(binding), normalisePosition(binding)); err != nil {
			return nil, err
		}
	}
	return secret, nil
}

func normaliseHost(b *coppicev1.Binding) error {
	b.Host, b.Port = strings.TrimSuffix(strings.ToLower(b.GetHost()), "."), cmp.Or(b.GetPort(), httpsPort)
	name, wild := strings.CutPrefix(b.GetHost(), "*.")
	if !hostPattern.MatchString(name) {
		return invalid("a secret cannot be bound to %q: give a name in ASCII, such as api.example.com or *.example.com, not `*`, an address or a URL", b.GetHost())
	}
	if b.GetPort() == httpPort {
		return invalid("a secret is sent only over TLS, which port %d does not speak: leave the port out for %d", httpPort, httpsPort)
	}
	if suffix, listed := publicsuffix.PublicSuffix(name); wild && listed && suffix == name {
		return invalid("anybody can register a name under %s: bind the secret to a domain of its own", b.GetHost())
	}
	return nil
}

func normaliseRequests(b *coppicev1.Binding) error {
	for i, method := range b.GetMethods() {
		if !httpguts.ValidHeaderFieldName(method) || method == "*" {
			return invalid("%.40q is not an HTTP method: give one such as GET, or none for all", method)
		}
		b.Methods[i] = strings.ToUpper(method)
	}
	for i, given := range b.GetPaths() {
		exact := given
		if strings.HasSuffix(given, "/*") {
			exact = strings.TrimSuffix(given, "*")
		}
		clean := exact == path.Clean(exact) || exact == path.Clean(exact)+"/" && exact != "//"
		sent, err := upstream.NormalisePath(given)
		if !clean || err != nil || strings.ContainsAny(exact, "*?#") || strings.ContainsFunc(exact, unicode.IsControl) {
			return invalid("no request would match the path %.200q: give one such as /v1/models, or /v1/* for all that is under it", given)
		}
		b.Paths[i] = sent
	}
	return nil
}

func normalisePosition(b *coppicev1.Binding) error {
	switch position := b.GetPosition().(type) {
	case nil:
		b.Position = &coppicev1.Binding_Header{Header: "Authorization"}
	case *coppicev1.Binding_Header:
		if !httpguts.ValidHeaderFieldName(position.Header) {
			// Do not quote the input: it may be a whole header line, including the secret.
			return invalid("a header is given by its name alone, such as Authorization or X-Api-Key")
		}
		if policy.IsReservedHeader(position.Header) {
			return invalid("the header %s is the gateway's to set, and cannot carry a secret", position.Header)
		}
	default:
		if !b.GetBasicAuth() && b.GetQueryParameter() == "" && b.GetFormField() == "" {
			return invalid("the position for %s is empty: name a header, a query parameter or a form field, or set basic_auth", b.GetHost())
		}
	}
	return nil
}

// checkValue validates a value, and returns it in the form in which it is stored. Its errors never quote
// the value.
func checkValue(secret *coppicev1.Secret, value []byte) ([]byte, error) {
	switch {
	case len(value) > maxValue:
		return nil, invalid("a secret's value has at most %d KiB", maxValue>>10)
	case secret.GetKind() == coppicev1.SecretKind_SECRET_KIND_TOTP:
		return normaliseSeed(value)
	case len(value) < minValue:
		return nil, invalid("the value is too short: one of under %d bytes cannot be taken out of responses safely", minValue)
	case bytes.HasPrefix(value, []byte(placeholder.Prefix)) && len(value) == len(placeholder.For("", "")):
		return nil, invalid("the value is a placeholder from a sandbox: give the real secret")
	}
	for _, b := range secret.GetBindings() {
		if (b.GetHeader() != "" || b.GetBasicAuth()) && !httpguts.ValidHeaderFieldValue(string(value)) {
			return nil, invalid("the value has a line break or another control character, which a header cannot carry: give one line")
		}
		if b.GetHeader() != "" && len(bytes.Trim(value, " \t")) != len(value) {
			return nil, invalid("the value begins or ends with a space, which a header would lose: remove it")
		}
	}
	return value, nil
}

// normaliseSeed accepts a TOTP seed as providers display it: in groups, and in either case.
func normaliseSeed(value []byte) ([]byte, error) {
	seed := strings.TrimRight(strings.ToUpper(strings.Join(strings.Fields(string(value)), "")), "=")
	// Add the padding, without which the decoder would accept a seed of an impossible length.
	if key, err := base32.StdEncoding.DecodeString(seed + strings.Repeat("=", -len(seed)&7)); err != nil || len(key) < minSeed {
		return nil, invalid("the value is not a seed of one-time codes: give the 16 or more letters and digits that are shown beside the QR code")
	}
	return []byte(seed), nil
}
