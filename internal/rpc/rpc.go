// Package rpc sets up gRPC the same way between all services.
package rpc

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/experimental"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/mem"
)

const (
	// streamWindow is fixed because a guest retains only a limited amount of output that it has
	// already sent. Everything in flight must fit in that, or a reconnect would lose data.
	streamWindow = 1 << 20
	// connWindow is large so that stalled streams do not hold up the others.
	connWindow = 1 << 30

	// writeBuffer is large enough to write a stream's largest message in one system call.
	// Connections share these buffers.
	writeBuffer = 256 << 10

	// Calls to a hung service fail once it has left a ping unanswered.
	pingEvery, pingTimeout = 10 * time.Second, 20 * time.Second

	// drainTime is how long calls in progress get when a service stops.
	drainTime = time.Second
)

// MaxBucketRecord is a message size limit that fits any session with its snapshots' records.
const MaxBucketRecord = 32 << 20

// These options add telemetry to every server, and to every connection to another service. They are
// set once, when a service starts.
var (
	ServerOptions []grpc.ServerOption
	ClientOptions []grpc.DialOption
)

// gRPC's default pool gives every message over 32 KiB a 1 MiB buffer, and zeroes all of it.
func init() {
	experimental.SetDefaultBufferPool(mem.NewTieredBufferPool(256, 4<<10, 16<<10, 32<<10, 65<<10, 129<<10, 257<<10, 513<<10, 1<<20))
}

// NewServer returns a gRPC server with Coppice's flow control.
func NewServer(options ...grpc.ServerOption) *grpc.Server {
	return grpc.NewServer(append(slices.Concat(ServerOptions, options),
		grpc.StaticStreamWindowSize(streamWindow),
		grpc.StaticConnWindowSize(connWindow),
		grpc.WriteBufferSize(writeBuffer),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: pingEvery / 2, PermitWithoutStream: true}),
	)...)
}

// Dial returns a connection to another service. It connects on first use, and reconnects quickly
// after that service restarts.
func Dial(address string, options ...grpc.DialOption) (*grpc.ClientConn, error) {
	return DialGuest(address, slices.Concat(ClientOptions, options)...)
}

// DialGuest is like Dial, but sends no trace context to the peer.
func DialGuest(address string, options ...grpc.DialOption) (*grpc.ClientConn, error) {
	return grpc.NewClient(address, append([]grpc.DialOption{
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithStaticStreamWindowSize(streamWindow),
		grpc.WithStaticConnWindowSize(connWindow),
		grpc.WithWriteBufferSize(writeBuffer),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: pingEvery, Timeout: pingTimeout}),
		grpc.WithNoProxy(),
		grpc.WithIdleTimeout(0),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 20 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: 500 * time.Millisecond},
			MinConnectTimeout: 20 * time.Second,
		}),
	}, options...)...)
}

// Listen opens a service's private Unix socket, for callers on the same host. The permissions of
// its directory decide who may connect.
func Listen(address string) (net.Listener, error) {
	path, ok := strings.CutPrefix(address, "unix:")
	if !ok {
		return nil, fmt.Errorf("%q cannot be a service's private address: use unix:PATH", address)
	}
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	listener, err := net.Listen("unix", path)
	if err != nil {
		return nil, err
	}
	if err := os.Chmod(path, 0o666); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	return listener, nil
}

// ListenTCPOrUnix is like Listen, but also accepts HOST:PORT.
func ListenTCPOrUnix(address string) (net.Listener, error) {
	if strings.HasPrefix(address, "unix:") {
		return Listen(address)
	}
	return net.Listen("tcp", address)
}

// Serve runs server until ctx ends. Open streams are then closed, and callers resume them.
func Serve(ctx context.Context, server *grpc.Server, listener net.Listener) error {
	stop := context.AfterFunc(ctx, func() {
		cut := time.AfterFunc(drainTime, server.Stop)
		defer cut.Stop()
		server.GracefulStop()
	})
	defer stop()
	if err := server.Serve(listener); !errors.Is(err, grpc.ErrServerStopped) {
		return err
	}
	return nil
}
