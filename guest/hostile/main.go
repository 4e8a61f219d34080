// Command hostile stands in for coppice-guest in tests. It is the real daemon until it
// is asked to describe /hostile/NAME, and from then on has the vice of that name. Every
// flood has an end, should the host not put one to it.
package main

import (
	"context"
	"strings"
	"sync/atomic"

	"google.golang.org/grpc"

	"github.com/coppice/coppice/guest/internal/daemon"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
)

// vice is a way to misbehave. What it leaves out is done properly.
type vice struct {
	// begin runs once, beside all else.
	begin func()
	// answer replaces a call, unless it returns neither an answer nor an error.
	answer func(ctx context.Context, request any) (any, error)
	// stream replaces the output of every stream.
	stream func(grpc.ServerStream) error
}

var current atomic.Pointer[vice]

func main() {
	current.Store(&vice{})
	daemon.Main(grpc.ChainUnaryInterceptor(interceptCall), grpc.ChainStreamInterceptor(interceptStream))
}

func interceptCall(ctx context.Context, request any, _ *grpc.UnaryServerInfo, proper grpc.UnaryHandler) (any, error) {
	if stat, ok := request.(*guestv1.StatFileRequest); ok {
		if next, ok := vices[strings.TrimPrefix(stat.GetLocation().GetPath(), "/hostile/")]; ok {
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
	return proper(ctx, request)
}

func interceptStream(service any, call grpc.ServerStream, _ *grpc.StreamServerInfo, proper grpc.StreamHandler) error {
	if stream := current.Load().stream; stream != nil {
		return stream(call)
	}
	return proper(service, call)
}
