package main

import (
	"net/http"
	"net/url"
	"regexp"
	"strconv"
	"strings"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/coppice/coppice/client/agenttools"
	"github.com/coppice/coppice/services/edge/internal/builds"
	"github.com/coppice/coppice/services/edge/internal/console"
	"github.com/coppice/coppice/services/edge/internal/control"
	"github.com/coppice/coppice/services/edge/internal/envd"
	"github.com/coppice/coppice/services/edge/internal/ingress"
	"github.com/coppice/coppice/services/edge/internal/reply"
	"github.com/coppice/coppice/services/edge/internal/sandbox"
)

// portHost matches the start of a port's host name.
var portHost = regexp.MustCompile(`^(\d{1,5})-([0-9a-z]{20})\.`)

// router serves everything on one port.
type router struct {
	domain                string
	consoleURL            *url.URL
	control, mcp, console http.Handler
	envd                  *envd.Server
	ingress               *ingress.Proxy
}

func newRouter(sandboxes *sandbox.Sandboxes, templates *builds.Builds, consoleURL *url.URL) http.Handler {
	tools := agenttools.NewServer(sandboxes.Client, "edge", control.KeyOf)
	// DNS rebinding is no threat here, since each call needs a key.
	options := &mcp.StreamableHTTPOptions{Stateless: true, DisableLocalhostProtection: true}
	return router{
		domain: sandboxes.Domain, control: control.New(sandboxes, templates), envd: envd.New(sandboxes), ingress: ingress.New(sandboxes),
		mcp:     control.Authenticated(sandboxes.Client, mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return tools }, options)),
		console: console.New(sandboxes.Client), consoleURL: consoleURL,
	}
}

func (e router) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	// The console's host comes first, so that no header or signed URL can serve a sandbox's content
	// from it.
	if strings.EqualFold((&url.URL{Host: r.Host}).Hostname(), e.consoleURL.Hostname()) {
		e.console.ServeHTTP(w, r)
		return
	}
	id, portText := r.Header.Get("E2b-Sandbox-Id"), r.Header.Get("E2b-Sandbox-Port")
	named := portHost.FindStringSubmatch(strings.ToLower(r.Host))
	if named != nil {
		portText, id = named[1], named[2]
	}
	port, err := strconv.ParseUint(portText, 10, 16)
	// A session's own server decides its own CORS policy.
	if own := named == nil || port == envd.Port || port == ingress.InterpreterPort; own && allowOrigins(w, r) {
		return
	}
	switch {
	case id != "" && (err != nil || port == 0):
		reply.Status(w, http.StatusBadRequest, "the port is not one from 1 to 65535")
	case id != "" && port == envd.Port:
		e.envd.Serve(w, r, id)
	case id != "":
		e.ingress.Serve(w, r, id, uint16(port))
	case strings.HasSuffix(r.Host, "."+e.domain) && !strings.HasPrefix(r.Host, "api."):
		reply.Status(w, http.StatusBadGateway, "a port's host name is PORT-ID."+e.domain+", with the session's id and not its name")
	case r.Method == http.MethodGet && (r.URL.Path == "/" || r.URL.Path == "/console"):
		http.Redirect(w, r, e.consoleURL.String(), http.StatusFound)
	case r.URL.Path == "/files":
		e.envd.Serve(w, r, "")
	case r.URL.Path == "/mcp":
		e.mcp.ServeHTTP(w, r)
	default:
		e.control.ServeHTTP(w, r)
	}
}

// allowOrigins allows requests from any origin, which is safe because no cookie grants access. It
// reports whether it has answered a preflight request.
func allowOrigins(w http.ResponseWriter, r *http.Request) bool {
	w.Header().Set("Access-Control-Allow-Origin", "*")
	w.Header().Set("Access-Control-Expose-Headers", "*")
	if r.Method != http.MethodOptions || r.Header.Get("Access-Control-Request-Method") == "" {
		return false
	}
	w.Header().Set("Access-Control-Allow-Methods", "GET, POST, PUT, PATCH, DELETE")
	w.Header().Set("Access-Control-Allow-Headers", r.Header.Get("Access-Control-Request-Headers"))
	w.WriteHeader(http.StatusNoContent)
	return true
}
