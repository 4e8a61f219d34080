// Command hostile replaces coppice-guest in tests. It behaves like the real daemon until it is
// asked to stat /hostile/NAME, and then misbehaves in the way with that name. Every flood is
// finite, in case the host fails to stop it.
package main

import (
	"context"
	"strings"
	"sync/atomic"

	"google.golang.org/grpc"

	"github.com/coppice/coppice/guest/internal/daemon"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
)

// behaviour is one way to misbehave. Calls that it does not override work normally.
type behaviour struct {
	// begin runs once, in the background.
	begin func()
	// answer replaces a unary call, unless it returns nil, nil.
	answer func(ctx context.Context, request any) (any, error)
	// stream replaces the output of every stream.
	stream func(grpc.ServerStream) error
}

var current atomic.Pointer[behaviour]

func main() {
	current.Store(&behaviour{})
	daemon.Main(grpc.ChainUnaryInterceptor(interceptCall), grpc.ChainStreamInterceptor(interceptStream))
}

func interceptCall(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	if stat, ok := request.(*guestv1.StatFileRequest); ok {
		if next, ok := behaviours[strings.TrimPrefix(stat.GetLocation().GetPath(), "/hostile/")]; ok {
			if current.Swap(next) != next && next.begin != nil {
				go next.begin()
			}
			return &guestv1.StatFileResponse{}, nil
		}
	}
	if answer := current.Load().answer; answer != nil {
		if reply, err := answer(ctx, request); reply != nil || err != nil {
			return reply, err
		}
	}
	return handler(ctx, request)
}

func interceptStream(service any, call grpc.ServerStream, _ *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	if stream := current.Load().stream; stream != nil {
		return stream(call)
	}
	return handler(service, call)
}
