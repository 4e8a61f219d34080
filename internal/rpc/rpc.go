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
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/experimental"
	"google.golang.org/grpc/keepalive"

	"github.com/coppice/coppice/internal/payload"
)

const (
	// streamWindow is fixed because a guest retains only a limited amount of output that it has
	// already sent. Everything in flight must fit in that, or a reconnect would lose data.
	streamWindow = 1 << 20
	// connWindow is large so that stalled streams do not hold up the others.
	connWindow = 1 << 30

	// socketBuffer is large enough to move a stream's chunk in one system call. Connections borrow
	// these buffers only while they use them, except for reading through TLS.
	socketBuffer = 513 << 10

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

func init() {
	experimental.SetDefaultBufferPool(payload.Pool)
	encoding.RegisterCodecV2(payload.Codec{})
}

// LargeReads is for a server that receives streams, and does not use TLS.
var LargeReads = grpc.ReadBufferSize(socketBuffer)

// NewServer returns a gRPC server with Coppice's flow control.
func NewServer(options ...grpc.ServerOption) *grpc.Server {
	return grpc.NewServer(append(slices.Concat(ServerOptions, options),
		grpc.StaticStreamWindowSize(streamWindow),
		grpc.StaticConnWindowSize(connWindow),
		grpc.WriteBufferSize(socketBuffer),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: pingEvery / 2, PermitWithoutStream: true}),
	)...)
}

// Dial returns a connection to another service. It connects on first use, and reconnects quickly
// after that service restarts.
func Dial(address string, options ...grpc.DialOption) (*grpc.ClientConn, error) {
	if path, ok := strings.CutPrefix(address, "unix:"); ok {
		options = slices.Concat([]grpc.DialOption{grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			conn, err := new(net.Dialer).DialContext(ctx, "unix", path)
			return GrowSendBuffer(conn), err
		})}, options)
	}
	return DialGuest(address, slices.Concat(ClientOptions, options)...)
}

// DialGuest is like Dial, but sends no trace context to the peer.
func DialGuest(address string, options ...grpc.DialOption) (*grpc.ClientConn, error) {
	return grpc.NewClient(address, append([]grpc.DialOption{
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithStaticStreamWindowSize(streamWindow),
		grpc.WithStaticConnWindowSize(connWindow),
		grpc.WithWriteBufferSize(socketBuffer),
		grpc.WithReadBufferSize(socketBuffer),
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
	return unixListener{listener}, nil
}

// unixListener gives its connections large send buffers.
type unixListener struct{ net.Listener }

func (l unixListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	return GrowSendBuffer(conn), err
}

// GrowSendBuffer lets a Unix socket take a whole chunk, as far as the host allows. By default, a
// writer waits for the reader every 208 KiB. A TCP socket's buffer grows by itself.
func GrowSendBuffer(conn net.Conn) net.Conn {
	if socket, ok := conn.(*net.UnixConn); ok {
		_ = socket.SetWriteBuffer(socketBuffer) // only speed depends on it
	}
	return conn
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
