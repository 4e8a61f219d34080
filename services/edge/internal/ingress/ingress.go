// Package ingress proxies HTTP requests to sessions' ports.
package ingress

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"net/http/httputil"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/services/edge/internal/reply"
	"github.com/coppice/coppice/services/edge/internal/sandbox"
)

const (
	// InterpreterPort is where the template code-interpreter-v1 runs any code that it is sent.
	InterpreterPort = 49999
	maxCell         = 16 << 20

	keyHeader     = "Coppice-Key"
	trafficHeader = "E2b-Traffic-Access-Token"
	accessHeader  = "X-Access-Token"

	// idleTime is short, since an open connection keeps a session awake.
	idleTime    = 5 * time.Second
	maxIdle     = 16
	maxHeader   = 256 << 10
	writeBuffer = 256 << 10
)

// waitKey marks requests for E2B sandboxes. Dialling must not wake those; only WakeForCaller may.
type waitKey struct{}

// Proxy serves every session's ports.
type Proxy struct {
	sandboxes *sandbox.Sandboxes
	transport *http.Transport
}

// New returns a proxy.
func New(sandboxes *sandbox.Sandboxes) *Proxy {
	return &Proxy{sandboxes: sandboxes, transport: &http.Transport{
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			host, portText, _ := net.SplitHostPort(address)
			id, _, _ := strings.Cut(host, ".")
			port, _ := strconv.ParseUint(portText, 10, 16)
			conn, err := sandboxes.Client.Dial(ctx, id, uint16(port))
			if err != nil {
				return nil, err
			}
			conn.Wait = ctx.Value(waitKey{}) != nil
			return conn, nil
		},
		// The connection goes to the session by id, so its certificate proves nothing more.
		TLSClientConfig: &tls.Config{InsecureSkipVerify: true},
		IdleConnTimeout: idleTime, MaxIdleConnsPerHost: maxIdle, MaxResponseHeaderBytes: maxHeader, WriteBufferSize: writeBuffer, DisableCompression: true,
	}}
}

// Serve proxies a request to a port, if the port is public or the request has a key or a token.
func (p *Proxy) Serve(w http.ResponseWriter, r *http.Request, id string, port uint16) {
	s, ctx, err := p.authorise(r, id, port)
	if err == nil {
		// The sandbox is woken with the edge's own key.
		err = s.WakeForCaller(r.Context(), ctx)
		r = r.WithContext(ctx)
	}
	if err == nil && isInterpreter(s, port) {
		err = prepareCell(w, r, s)
	}
	if err != nil {
		replyError(w, id, err)
		return
	}
	if s.Settings != nil {
		r = r.WithContext(context.WithValue(r.Context(), waitKey{}, true))
	}
	// Let the response begin before the request has ended.
	_ = http.NewResponseController(w).EnableFullDuplex()
	(&httputil.ReverseProxy{
		Transport: p.transport, FlushInterval: -1, ErrorLog: slog.NewLogLogger(slog.Default().Handler(), slog.LevelDebug),
		Rewrite: func(request *httputil.ProxyRequest) { rewrite(request, s, port) },
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			if status.Code(err) == codes.FailedPrecondition {
				reply.Unreachable(w, id, "The sandbox is running but port is not open: "+status.Convert(err).Message())
			} else {
				replyError(w, id, err)
			}
		},
	}).ServeHTTP(w, r)
}

func isInterpreter(s *sandbox.Sandbox, port uint16) bool {
	return s.Settings != nil && port == InterpreterPort
}

// authorise finds a request's session, and returns a context with the key to use for its port.
func (p *Proxy) authorise(r *http.Request, id string, port uint16) (*sandbox.Sandbox, context.Context, error) {
	ctx := r.Context()
	if key := r.Header.Get(keyHeader); key != "" {
		ctx = sandbox.WithKey(ctx, key)
		s, err := p.sandboxes.Session(ctx, id)
		return s, ctx, err
	}
	s, err := p.sandboxes.Session(ctx, id)
	if err != nil {
		return nil, nil, err
	}
	public := s.GetIngress().GetAllPortsPublic() || slices.Contains(s.GetIngress().GetPublicPorts(), uint32(port))
	header, purpose := trafficHeader, sandbox.Traffic
	if isInterpreter(s, port) {
		// The interpreter is never public. The SDKs send the access token only with code to run.
		if public = false; !strings.HasPrefix(r.RequestURI, "/contexts") {
			header, purpose = accessHeader, sandbox.Access
		}
	}
	switch keyID := p.sandboxes.TokenKeyID(purpose, id, r.Header.Get(header)); {
	case public:
	case keyID != "":
		ctx = sandbox.OnBehalfOf(ctx, keyID)
		s, err = p.sandboxes.Session(ctx, id)
	case s.Settings == nil:
		// Do not reveal to an unauthenticated caller that the session exists.
		err = status.Error(codes.NotFound, sandbox.NotFound)
	default:
		// Programs written for E2B expect this status.
		err = status.Errorf(codes.PermissionDenied, "port %d is private: send its token, or an API key in the header %s", port, keyHeader)
	}
	return s, ctx, err
}

func replyError(w http.ResponseWriter, id string, err error) {
	switch status.Code(err) {
	case codes.Unauthenticated, codes.PermissionDenied, codes.InvalidArgument, codes.ResourceExhausted:
		reply.Error(w, err)
	case codes.NotFound:
		// E2B's clients compare the whole message.
		reply.JSON(w, http.StatusBadGateway, reply.Problem{
			Code: http.StatusBadGateway, Message: sandbox.NotFound, SandboxID: id,
			Advice: "if the port is private, send an API key in the header " + keyHeader + ", or make it public",
		})
	default:
		reply.Unreachable(w, id, status.Convert(err).Message())
	}
}

func rewrite(request *httputil.ProxyRequest, s *sandbox.Sandbox, port uint16) {
	out := request.Out
	// The key's id is part of the host, so that pooled connections are never shared between keys.
	out.URL.Scheme, out.URL.Host, out.URL.RawQuery = "http", fmt.Sprint(s.GetId(), ".", sandbox.KeyID(out.Context()), ":", port), request.In.URL.RawQuery
	request.SetXForwarded()
	out.Header.Del(keyHeader)
	out.Header.Del(trafficHeader)
	if s.Settings == nil {
		return
	}
	if port == InterpreterPort {
		out.Header.Del(accessHeader)
	}
	if slices.Contains(s.Settings.Network.HTTPSPorts, port) {
		out.URL.Scheme = "https"
	}
	if mask := s.Settings.Network.MaskRequestHost; mask != "" {
		out.Host = strings.ReplaceAll(mask, "${PORT}", fmt.Sprint(port))
	}
}

// prepareCell adds the session's variables to a request for the interpreter, which lacks them
// because it was started with the template.
func prepareCell(w http.ResponseWriter, r *http.Request, s *sandbox.Sandbox) error {
	var cell map[string]any
	if err := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxCell)).Decode(&cell); errors.Is(err, io.EOF) {
		r.Body, r.ContentLength, r.TransferEncoding = http.NoBody, 0, nil
		return nil
	} else if err != nil || cell == nil {
		return status.Error(codes.InvalidArgument, "the code interpreter takes a JSON object of up to 16 MiB")
	}
	if env := s.E2BEnv(); r.RequestURI == "/execute" {
		maps.Copy(env, s.GetEnv())
		cell["session_env"] = env
	}
	body, err := json.Marshal(cell)
	r.Body, r.ContentLength, r.TransferEncoding = io.NopCloser(bytes.NewReader(body)), int64(len(body)), nil
	return err
}
