// Package sandbox attaches the sandboxes that the node hands over, and routes their
// traffic to the DNS server, the HTTP proxy or the opaque relay.
package sandbox

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/sandboxnet"
	"github.com/coppice/coppice/internal/upstream"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	"github.com/coppice/coppice/services/gateway/internal/audit"
	"github.com/coppice/coppice/services/gateway/internal/authority"
	"github.com/coppice/coppice/services/gateway/internal/inject"
)

// acceptDelay is the wait after a failed accept, such as when file descriptors have run out.
const acceptDelay = 100 * time.Millisecond

// Shared holds the dependencies that all of a gateway's sandboxes share.
type Shared struct {
	inject.Clients
	Audit     *audit.Log
	Authority *authority.Authority
	Dialer    *upstream.Dialer
	Holds     gatewayv1.HoldServiceClient
	// The limits apply to each sandbox.
	MaxConnections int
	MaxBandwidth   uint64
}

// Server implements GatewayService.
type Server struct {
	gatewayv1.UnimplementedGatewayServiceServer
	shared   Shared
	attached sync.Map // From id to *sandbox.
}

// NewServer returns a server with no sandboxes.
func NewServer(shared Shared) *Server { return &Server{shared: shared} }

// Configure implements GatewayService.
func (s *Server) Configure(_ context.Context, request *gatewayv1.ConfigureRequest) (*gatewayv1.ConfigureResponse, error) {
	found, ok := s.attached.Load(request.GetSandboxId())
	if !ok {
		return nil, status.Errorf(codes.NotFound, "sandbox %q is not attached to the gateway", request.GetSandboxId())
	}
	found.(*sandbox).enforcer.Configure(request.GetRules())
	return &gatewayv1.ConfigureResponse{}, nil
}

// ServeHandovers attaches a sandbox for each of the node's connections, until ctx ends.
func (s *Server) ServeHandovers(ctx context.Context, listener net.Listener) error {
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	acceptAll(listener, func(conn net.Conn) { go s.attach(ctx, conn.(*net.UnixConn)) })
	return ctx.Err()
}

func (s *Server) attach(ctx context.Context, node *net.UnixConn) {
	ctx, detach := context.WithCancel(ctx)
	defer detach()
	context.AfterFunc(ctx, func() { _ = node.Close() })
	w, err := sandboxnet.Receive(node)
	if err != nil {
		if !errors.Is(err, io.EOF) {
			slog.Warn("cannot attach a sandbox", "error", err)
		}
		return
	}
	// Close the sockets before the node's connection, so that the node can then listen on them again.
	defer w.Streams.Close()
	defer w.Lookups.Close()
	if w.Expired() {
		return
	}

	box := newSandbox(ctx, detach, s.shared, w.Rules)
	if old, ok := s.attached.Swap(w.SandboxID, box); ok {
		old.(*sandbox).detach()
	}
	defer s.attached.CompareAndDelete(w.SandboxID, box)
	go box.dns.ServePackets(ctx, w.Lookups)
	go acceptAll(w.Streams, box.accept)
	go box.tracker.Report(ctx, func(busy bool) {
		state := sandboxnet.Idle
		if busy {
			state = sandboxnet.Busy
		}
		_, _ = node.Write([]byte{state})
	})
	if w.FollowLease(node); w.Expired() {
		slog.Warn("cutting off a sandbox whose lease has ended", "sandbox", w.SandboxID)
	}
}

// acceptAll passes each of a listener's connections to take, until the listener is closed.
func acceptAll(listener net.Listener, take func(net.Conn)) {
	for {
		switch conn, err := listener.Accept(); {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil:
			slog.Warn("cannot accept a connection", "error", err)
			time.Sleep(acceptDelay)
		default:
			take(conn)
		}
	}
}
