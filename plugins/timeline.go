package plugins

import (
	"context"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pluginv1 "github.com/coppice/coppice/proto/coppice/plugin/v1"
)

const (
	// TimelineKey is the trailer in which a plugin answers a traced call with its
	// pluginv1.Timeline. The host makes the spans.
	TimelineKey = "coppice-timeline-bin"
	// MaxSteps is how many steps of one call are kept.
	MaxSteps = 16
)

type timelineKey struct{}

type timeline struct {
	mu    sync.Mutex
	steps []*pluginv1.Step
}

// Step shows a part of a call in the host's trace, from now until end. Its name must be
// a constant.
func Step(ctx context.Context, name string) (end func()) {
	t, traced := ctx.Value(timelineKey{}).(*timeline)
	if !traced {
		return func() {}
	}
	start := timestamppb.Now()
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		if len(t.steps) < MaxSteps {
			t.steps = append(t.steps, &pluginv1.Step{Name: name, StartTime: start, EndTime: timestamppb.Now()})
		}
	}
}

// keepTimeline returns the context of a call, and what must end it.
func keepTimeline(ctx context.Context) (context.Context, func()) {
	if len(metadata.ValueFromIncomingContext(ctx, "traceparent")) == 0 {
		return ctx, func() {}
	}
	t, start := &timeline{}, timestamppb.Now()
	return context.WithValue(ctx, timelineKey{}, t), func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		if told, err := proto.Marshal(&pluginv1.Timeline{Call: &pluginv1.Step{StartTime: start, EndTime: timestamppb.Now()}, Steps: t.steps}); err == nil {
			_ = grpc.SetTrailer(ctx, metadata.Pairs(TimelineKey, string(told)))
		}
	}
}

func timeUnary(ctx context.Context, req any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	ctx, end := keepTimeline(ctx)
	defer end()
	return handler(ctx, req)
}

func timeStream(service any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	ctx, end := keepTimeline(stream.Context())
	defer end()
	return handler(service, timedStream{stream, ctx})
}

type timedStream struct {
	grpc.ServerStream
	ctx context.Context
}

func (s timedStream) Context() context.Context { return s.ctx }
