// Package console serves the web console: its static files, and the public API in a form that a
// page can call. Every call uses the signed-in user's key. The edge's own key is used only to close
// the shells of keys that are no longer valid.
package console

import (
	"crypto/sha256"
	"embed"
	"fmt"
	"io/fs"
	"net/http"
	"strings"

	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/services/edge/internal/reply"
)

const (
	pagePolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; frame-src 'self'; " +
		"worker-src 'none'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
	// The terminal parses a guest's output and needs inline styles, so it runs in a frame with no
	// origin, no network and no key.
	framePolicy = "sandbox allow-scripts; default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; " +
		"worker-src 'none'; base-uri 'none'; form-action 'none'; frame-ancestors 'self'"
)

//go:embed web
var embedded embed.FS

type server struct{ api *client.Client }

// New returns the console's handler. Nothing else may be served on its host name: the
// page keeps its key in that origin's storage.
func New(api *client.Client) http.Handler {
	s, routes := server{api}, http.NewServeMux()
	routes.Handle("GET /", assets())
	routes.Handle("POST /api/{service}/{method}", asCaller(s.call))
	routes.Handle("GET /api/file", asCaller(s.download))
	routes.Handle("PUT /api/file", asCaller(s.upload))
	routes.Handle("GET /api/patch", asCaller(s.patch))
	routes.HandleFunc("GET /api/terminal", s.terminal)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		header := w.Header()
		header.Set("Content-Security-Policy", pagePolicy)
		header.Set("X-Content-Type-Options", "nosniff")
		header.Set("Referrer-Policy", "no-referrer")
		header.Set("Cache-Control", "no-store")
		// Sessions' pages are on the same site, so by default they could share windows and
		// processes with the console.
		header.Set("Cross-Origin-Opener-Policy", "same-origin")
		header.Set("Cross-Origin-Resource-Policy", "same-origin")
		header.Set("Origin-Agent-Cluster", "?1")
		routes.ServeHTTP(w, r)
	})
}

func assets() http.Handler {
	web, _ := fs.Sub(embedded, "web")
	files := http.FileServerFS(web)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		content, err := fs.ReadFile(web, strings.TrimPrefix(r.URL.Path, "/"))
		if err == nil {
			w.Header().Set("Cache-Control", "no-cache")
			w.Header().Set("ETag", fmt.Sprintf(`"%.16x"`, sha256.Sum256(content)))
		} else if r.URL.Path != "/" {
			http.NotFound(w, r)
			return
		}
		if strings.HasPrefix(r.URL.Path, "/terminal/") || strings.HasPrefix(r.URL.Path, "/third_party/") {
			w.Header().Set("Content-Security-Policy", framePolicy)
			// For a frame with no origin, even its own files are cross-origin.
			w.Header().Set("Cross-Origin-Resource-Policy", "cross-origin")
			w.Header().Set("Access-Control-Allow-Origin", "*")
		}
		files.ServeHTTP(w, r)
	})
}

// asCaller makes do's API calls use the request's key. do may return an error only if it has not
// written a response.
func asCaller(do func(http.ResponseWriter, *http.Request) error) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		key := strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")
		if err := do(w, r.WithContext(client.WithAPIKey(r.Context(), key))); err != nil {
			reply.JSON(w, reply.Of(err).Code, failureOf(err))
		}
	})
}

// failure is the JSON form of an error.
type failure struct {
	Error problem `json:"error"`
}

type problem struct {
	Code    string `json:"code"`
	Message string `json:"message"`
}

func failureOf(err error) failure {
	return failure{problem{Code: status.Code(err).String(), Message: status.Convert(err).Message()}}
}
