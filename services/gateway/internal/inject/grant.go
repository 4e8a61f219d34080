package inject

import (
	"cmp"
	"net/http"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/coppice/coppice/internal/policy"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// grant is a secret that the session may use.
type grant struct {
	*coppicev1.Secret
	value       string
	placeholder string
}

func (g *grant) expired() bool {
	return g.GetExpireTime() != nil && !time.Now().Before(g.GetExpireTime().AsTime())
}

// id distinguishes the secret from those of the same name in other scopes. It is stored in notes, so its
// format must not change.
func (g *grant) id() string {
	scope := g.GetScope()
	return strings.Join([]string{g.GetName(), scope.GetProject(), scope.GetUser(), scope.GetSession()}, "\n")
}

func (g *grant) hosts() []string {
	var hosts []string
	for _, b := range g.GetBindings() {
		hosts = append(hosts, b.GetHost())
	}
	return hosts
}

func (g *grant) fillsForms() bool {
	return slices.ContainsFunc(g.GetBindings(), func(b *coppicev1.Binding) bool { return b.GetFormField() != "" })
}

// MethodOverrides are the headers that make some servers treat a request as having another method.
var MethodOverrides = []string{"X-Http-Method-Override", "X-Http-Method", "X-Method-Override"}

// target is where a request goes.
type target struct {
	host, port, path string
	sentPath         string   // With its escapes, as bindings spell it.
	methods          []string // The real method, and any from override headers.
	// safe reports whether the request may carry a secret at all. It needs TLS, and must not be a TRACE,
	// which is echoed, or a CONNECT, whose tunnel can't be inspected.
	safe bool
}

func targetOf(req *http.Request) target {
	t := target{host: policy.CanonicalHost(req.URL.Hostname()), port: cmp.Or(req.URL.Port(), "443"), path: cmp.Or(req.URL.Path, "/")}
	t.sentPath = cmp.Or(req.URL.Opaque, req.URL.EscapedPath(), "/")
	t.methods = []string{req.Method}
	for _, name := range MethodOverrides {
		t.methods = append(t.methods, req.Header[name]...)
	}
	t.safe = req.URL.Scheme == "https" && !hasMethod(t.methods, http.MethodTrace) &&
		!hasMethod(t.methods, "TRACK") && !hasMethod(t.methods, http.MethodConnect)
	return t
}

// location returns the same value for a Location header as for the normalised request that follows it.
func (t target) location() string { return t.host + path.Clean(t.path) }

func (t target) isHostOf(b *coppicev1.Binding) bool {
	return hostMatches(b.GetHost(), t.host) && strconv.Itoa(int(cmp.Or(b.GetPort(), 443))) == t.port
}

func (t target) pathMattersTo(b *coppicev1.Binding) bool {
	return (len(b.GetPaths()) > 0 || b.GetFormField() != "") && t.isHostOf(b)
}

func (t target) matches(b *coppicev1.Binding) bool {
	if !t.safe || !t.isHostOf(b) {
		return false
	}
	for _, method := range t.methods {
		if len(b.GetMethods()) > 0 && !hasMethod(b.GetMethods(), method) {
			return false
		}
	}
	return len(b.GetPaths()) == 0 || slices.ContainsFunc(b.GetPaths(), t.under)
}

func (t target) under(pattern string) bool {
	folder, ok := strings.CutSuffix(pattern, "/*")
	if !ok {
		return t.sentPath == pattern
	}
	// Normalising leaves `..%2f`, `..\` and `..;`, which some servers treat as the parent directory.
	steps := strings.FieldsFunc(t.path, func(r rune) bool { return r == '/' || r == '\\' || r == ';' })
	return strings.HasPrefix(t.sentPath, folder+"/") && !slices.Contains(steps, "..")
}

func hasMethod(methods []string, method string) bool {
	return slices.ContainsFunc(methods, func(m string) bool { return strings.EqualFold(m, method) })
}

func hostMatches(pattern, host string) bool {
	pattern = policy.CanonicalHost(pattern)
	return host == pattern || strings.HasPrefix(pattern, "*.") && strings.HasSuffix(host, pattern[1:])
}
