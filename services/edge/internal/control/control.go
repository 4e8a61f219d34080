// Package control serves E2B's control API, with each caller's own key.
package control

import (
	"cmp"
	"encoding/base64"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/internal/apikey"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/edge/internal/builds"
	"github.com/coppice/coppice/services/edge/internal/reply"
	"github.com/coppice/coppice/services/edge/internal/sandbox"
)

const (
	maxRequest = 2 << 20
	maxPage    = 100
)

type server struct {
	sandboxes *sandbox.Sandboxes
	api       *client.Client
	builds    *builds.Builds
}

// New returns the API's handler.
func New(sandboxes *sandbox.Sandboxes, templates *builds.Builds) http.Handler {
	s, routes := &server{sandboxes: sandboxes, api: sandboxes.Client, builds: templates}, http.NewServeMux()
	for _, version := range []string{"", "/v2"} {
		route(routes, "POST "+version+"/sandboxes", s.create)
		route(routes, "GET "+version+"/sandboxes", s.list)
		route(routes, "POST "+version+"/sandboxes/{id}/connect", withSandbox(s, s.connect))
		route(routes, "GET "+version+"/templates", s.listTemplates)
	}
	route(routes, "GET /sandboxes/{id}", withSandbox(s, s.describe))
	route(routes, "DELETE /sandboxes/{id}", withSandbox(s, s.kill))
	route(routes, "POST /sandboxes/{id}/timeout", withSandbox(s, s.setTimeout))
	route(routes, "POST /sandboxes/{id}/pause", withSandbox(s, s.pause))
	route(routes, "POST /sandboxes/{id}/fork", withSandbox(s, s.fork))
	route(routes, "PUT /sandboxes/{id}/network", withSandbox(s, s.setNetwork))
	route(routes, "GET /sandboxes/{id}/metrics", withSandbox(s, s.metrics))
	route(routes, "GET /sandboxes/{id}/logs", withSandbox(s, s.logs))
	route(routes, "POST /sandboxes/{id}/snapshots", withSandbox(s, s.snapshot))
	route(routes, "GET /snapshots", s.listSnapshots)

	route(routes, "DELETE /templates/{id}", s.deleteTemplate)
	// ServeMux refuses /templates/aliases/{name} beside /templates/{id}/tags.
	route(routes, "GET /templates/{id}/{part}", s.aliasOrTags)
	route(routes, "POST /templates/tags", s.tag)
	route(routes, "DELETE /templates/tags", s.untag)
	route(routes, "POST /v3/templates", s.newBuild)
	route(routes, "GET /templates/{id}/files/{hash}", s.findFiles)
	routes.HandleFunc("PUT /build-files/{name}", s.receiveFiles)
	route(routes, "POST /v2/templates/{id}/builds/{build}", s.startBuild)
	route(routes, "GET /templates/{id}/builds/{build}/status", s.buildStatus)

	route(routes, "POST /secrets", s.createSecret)
	route(routes, "GET /secrets", s.listSecrets)
	route(routes, "GET /secrets/{id}", s.getSecret)
	route(routes, "POST /secrets/{id}", s.updateSecret)
	route(routes, "DELETE /secrets/{id}", s.deleteSecret)

	routes.HandleFunc("GET /health", func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusNoContent) })
	routes.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		if strings.HasPrefix(r.URL.Path, "/volume") {
			reply.Error(w, errNoVolumes)
		} else {
			reply.Status(w, http.StatusNotImplemented, "Coppice does not have "+r.Method+" "+r.URL.EscapedPath()+" of E2B's API")
		}
	})
	return routes
}

var errNoVolumes = status.Error(codes.Unimplemented, "Coppice has no volumes: keep the files in the sandbox, which can be paused for as long as you like")

// KeyOf returns the API key in a request's headers.
func KeyOf(header http.Header) string {
	scheme, bearer, _ := strings.Cut(header.Get("Authorization"), " ")
	if !strings.EqualFold(scheme, "Bearer") {
		bearer = ""
	}
	return apikey.FromE2B(strings.TrimSpace(cmp.Or(header.Get("X-Api-Key"), bearer)))
}

// Authenticated passes on only the requests that have a valid key, and adds the key to their
// contexts.
func Authenticated(api *client.Client, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		r = r.WithContext(sandbox.WithKey(r.Context(), KeyOf(r.Header)))
		if err := checkKey(r, api); err != nil {
			reply.Error(w, err)
			return
		}
		next.ServeHTTP(w, r)
	})
}

// checkKey validates the request's key, for handlers that do not begin with a call to the API.
func checkKey(r *http.Request, api *client.Client) error {
	_, err := api.Keys.GetCaller(r.Context(), &coppicev1.GetCallerRequest{})
	return err
}

// response is an HTTP status and a body, which may be nil.
type response struct {
	status   int
	body     any
	nextPage string
}

func ok(body any) response      { return response{status: http.StatusOK, body: body} }
func created(body any) response { return response{status: http.StatusCreated, body: body} }

var noContent = response{status: http.StatusNoContent}

// noBody is the body type of a request that has none.
type noBody struct{}

func route[Body any](routes *http.ServeMux, pattern string, do func(*http.Request, Body) (response, error)) {
	routes.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
		var body Body
		if err := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxRequest)).Decode(&body); err != nil && !errors.Is(err, io.EOF) {
			reply.Status(w, http.StatusBadRequest, "the request is not the JSON that is expected, of up to 2 MiB: "+err.Error())
			return
		}
		result, err := do(r.WithContext(sandbox.WithKey(r.Context(), KeyOf(r.Header))), body)
		if result.nextPage != "" {
			w.Header().Set("X-Next-Token", result.nextPage)
		}
		switch {
		case status.Code(err) == codes.Unauthenticated:
			reply.Status(w, http.StatusUnauthorized, "the API key is missing or not known here: set E2B_API_KEY as the stack's client.env does")
		case err != nil:
			reply.Error(w, err)
		case result.body == nil:
			w.WriteHeader(result.status)
		default:
			reply.JSON(w, result.status, result.body)
		}
	})
}

// withSandbox looks up the sandbox in the request's path, and passes it to do.
func withSandbox[Body any](s *server, do func(*http.Request, *sandbox.Sandbox, Body) (response, error)) func(*http.Request, Body) (response, error) {
	return func(r *http.Request, body Body) (response, error) {
		found, err := s.sandboxes.Find(r.Context(), r.PathValue("id"))
		if err != nil {
			return response{}, err
		}
		return do(r, found, body)
	}
}

// page returns the requested page of items, sorted by key.
func page[Item any](r *http.Request, items []Item, ascending bool, key func(Item) string) (response, error) {
	query, direction := r.URL.Query(), map[bool]int{true: 1, false: -1}[ascending]
	limit, limitErr := strconv.Atoi(cmp.Or(query.Get("limit"), strconv.Itoa(maxPage)))
	after, err := base64.RawURLEncoding.DecodeString(query.Get("nextToken"))
	if limitErr != nil || limit < 1 || err != nil {
		return response{}, status.Error(codes.InvalidArgument, "limit must be at least 1, and nextToken must come from the previous page")
	}
	items = slices.DeleteFunc(append([]Item{}, items...), func(item Item) bool {
		return len(after) > 0 && direction*strings.Compare(key(item), string(after)) <= 0
	})
	slices.SortFunc(items, func(a, b Item) int { return direction * strings.Compare(key(a), key(b)) })
	if limit = min(limit, maxPage); len(items) <= limit {
		return ok(items), nil
	}
	return response{http.StatusOK, items[:limit], base64.RawURLEncoding.EncodeToString([]byte(key(items[limit-1])))}, nil
}
