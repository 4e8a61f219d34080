// Package envd emulates the daemon that E2B's SDKs expect in a sandbox.
package envd

import (
	"context"
	"net/http"
	"path"
	"strconv"
	"strings"
	"sync"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/internal/baseimage"
	"github.com/coppice/coppice/services/edge/internal/reply"
	"github.com/coppice/coppice/services/edge/internal/sandbox"
)

const (
	// Port is the port on which the SDKs expect the daemon.
	Port = 49983

	maxMessage       = 32 << 20
	defaultKeepalive = 50 * time.Second
)

// Server emulates the daemon for every sandbox.
type Server struct {
	sandboxes *sandbox.Sandboxes
	api       *client.Client
	routes    *http.ServeMux
	tokens    tokenCache
	watchers  watchers
}

// call is the sandbox and user of a request.
type call struct {
	*sandbox.Sandbox
	user      string
	keepalive time.Duration
}

// directory returns where the user's commands run by default, and where relative paths start. The
// base template's directory stands for a home, since E2B's has none.
func (c call) directory() string {
	if dir := c.GetWorkdir(); dir != "" && (dir != baseimage.Workdir || c.GetCommandUser() != baseimage.User) {
		return dir
	}
	return "~"
}

// resolve makes a relative path start from the default directory. Others stay as they are.
func (c call) resolve(name string) string {
	if name == "" || name == "~" || strings.HasPrefix(name, "~/") || path.IsAbs(name) {
		return name
	}
	return c.directory() + "/" + name
}

type callKey struct{}

func callOf(ctx context.Context) call { return ctx.Value(callKey{}).(call) }

// New returns a server.
func New(sandboxes *sandbox.Sandboxes) *Server {
	s := &Server{sandboxes: sandboxes, api: sandboxes.Client, routes: http.NewServeMux(), watchers: watchers{byID: map[string]*watcher{}, streamed: map[string][]*client.Watch{}}}
	s.routes.HandleFunc("GET /health", func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusNoContent) })
	s.routes.HandleFunc("GET /files", s.download)
	s.routes.HandleFunc("POST /files", s.upload)

	const process, files = "/process.Process/", "/filesystem.Filesystem/"
	stream(s, process+"Start", s.start)
	stream(s, process+"Connect", s.attach)
	unary(s, process+"List", s.list)
	unary(s, process+"Update", s.resize)
	unary(s, process+"SendInput", s.sendInput)
	unary(s, process+"CloseStdin", s.closeInput)
	unary(s, process+"SendSignal", s.signal)
	s.routes.Handle(process+"StreamInput", connect.NewClientStreamHandler(process+"StreamInput", s.streamInput, connect.WithReadMaxBytes(maxMessage)))
	unary(s, files+"Stat", s.stat)
	unary(s, files+"ListDir", s.listDirectory)
	unary(s, files+"MakeDir", flushing(s, s.makeDirectory))
	unary(s, files+"Move", flushing(s, s.move))
	unary(s, files+"Remove", flushing(s, s.remove))
	stream(s, files+"WatchDir", s.watch)
	unary(s, files+"CreateWatcher", s.createWatcher)
	unary(s, files+"GetWatcherEvents", s.pollWatcher)
	unary(s, files+"RemoveWatcher", s.removeWatcher)
	return s
}

// Serve answers a request for a sandbox. id may be empty for a signed URL.
func (s *Server) Serve(w http.ResponseWriter, r *http.Request, id string) {
	owner, err := s.authenticate(r, id)
	if err != nil {
		reply.Error(w, err)
		return
	}
	// The sandbox is woken with the edge's own key, after the token's key has been validated.
	id, edgeCtx := owner.sandboxID, r.Context()
	if owner.keyID != "" {
		r = r.WithContext(sandbox.OnBehalfOf(edgeCtx, owner.keyID))
	}
	found, err := s.sandboxes.Find(r.Context(), id)
	switch code := status.Code(err); {
	case code == codes.Unauthenticated || code == codes.ResourceExhausted:
		reply.Error(w, err)
		return
	case err == nil && owner.keyID == "" && found.Paused():
		err = sandbox.ErrPaused
	case err == nil:
		err = found.WakeForCaller(edgeCtx, r.Context())
	}
	if err != nil {
		reply.Unreachable(w, id, status.Convert(err).Message())
		return
	}
	c := call{Sandbox: found, user: r.URL.Query().Get("username"), keepalive: defaultKeepalive}
	if user, _, ok := r.BasicAuth(); ok && r.URL.Path != "/files" {
		c.user = user
	}
	if seconds, _ := strconv.ParseUint(r.Header.Get("Keepalive-Ping-Interval"), 10, 16); seconds > 0 {
		c.keepalive = time.Duration(seconds) * time.Second
	}
	s.routes.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), callKey{}, c)))
}

// tokenOwner is the sandbox that a token is for, and the key that it was issued to.
type tokenOwner struct{ sandboxID, keyID string }

func (s *Server) authenticate(r *http.Request, id string) (tokenOwner, error) {
	owner := tokenOwner{id, s.sandboxes.TokenKeyID(sandbox.Access, id, r.Header.Get("X-Access-Token"))}
	switch {
	case owner.keyID != "" || r.URL.Path == "/health":
		return owner, nil
	case r.URL.Path == "/files":
		return s.verifySignature(r, id)
	default:
		return owner, status.Error(codes.Unauthenticated, "the header X-Access-Token is missing, or is not this sandbox's")
	}
}

func unary[Request, Response any](s *Server, procedure string, do func(context.Context, call, *Request) (*Response, error)) {
	s.routes.Handle(procedure, connect.NewUnaryHandlerSimple(procedure, func(ctx context.Context, request *Request) (*Response, error) {
		response, err := do(ctx, callOf(ctx), request)
		return response, toConnect(ctx, err)
	}, connect.WithReadMaxBytes(maxMessage)))
}

// sender writes to a stream. After the first message, it sends keepalives while the stream is idle.
type sender[Response any] struct {
	stream *connect.ServerStream[Response]
	mu     sync.Mutex
	every  time.Duration
	timer  *time.Timer
	ended  bool
}

func (s *sender[Response]) send(response, keepalive *Response) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ended {
		return nil
	}
	if s.timer == nil {
		s.timer = time.AfterFunc(s.every, func() { _ = s.send(keepalive, keepalive) })
	}
	s.timer.Reset(s.every)
	return s.stream.Send(response)
}

func (s *sender[Response]) end() (begun bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ended = true; s.timer != nil {
		s.timer.Stop()
	}
	return s.timer != nil
}

// isGone distinguishes a sandbox that was killed from one that has come back from a crash or a
// rollback.
func (s *Server) isGone(ctx context.Context, c call) bool {
	_, err := s.sandboxes.Find(ctx, c.GetId())
	return err != nil
}

func stream[Request, Response any](s *Server, procedure string, do func(context.Context, call, *Request, *sender[Response]) error) {
	handler := connect.NewServerStreamHandlerSimple(procedure, func(ctx context.Context, request *Request, out *connect.ServerStream[Response]) error {
		c := callOf(ctx)
		sending := &sender[Response]{stream: out, every: c.keepalive}
		err := do(ctx, c, request, sending)
		if code := status.Code(err); sending.end() && (code == codes.NotFound || (code == codes.Aborted && s.isGone(ctx, c))) {
			// The SDKs recognise a dead sandbox by a broken connection.
			panic(http.ErrAbortHandler)
		}
		return toConnect(ctx, err)
	}, connect.WithReadMaxBytes(maxMessage))
	s.routes.Handle(procedure, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		// Output is sent as it comes, in chunks too small to be worth compressing.
		r.Header.Del("Connect-Accept-Encoding")
		handler.ServeHTTP(w, r)
	}))
}
