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
	// TimelineKey is the trailer in which a plugin returns the pluginv1.Timeline of a traced call.
	// The host turns it into spans.
	TimelineKey = "coppice-timeline-bin"
	// MaxSteps is how many steps of one call are kept.
	MaxSteps = 16
)

type timelineKey struct{}

type timeline struct {
	mu    sync.Mutex
	steps []*pluginv1.Step
}

// Step records a part of a call in the host's trace, from now until end is called. name must be a
// constant.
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

// startTimeline starts recording a call if it is traced. The returned function sends the timeline.
func startTimeline(ctx context.Context) (context.Context, func()) {
	if len(metadata.ValueFromIncomingContext(ctx, "traceparent")) == 0 {
		return ctx, func() {}
	}
	t, start := &timeline{}, timestamppb.Now()
	return context.WithValue(ctx, timelineKey{}, t), func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		if encoded, err := proto.Marshal(&pluginv1.Timeline{Call: &pluginv1.Step{StartTime: start, EndTime: timestamppb.Now()}, Steps: t.steps}); err == nil {
			_ = grpc.SetTrailer(ctx, metadata.Pairs(TimelineKey, string(encoded)))
		}
	}
}

func timeUnary(ctx context.Context, req any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	ctx, end := startTimeline(ctx)
	defer end()
	return handler(ctx, req)
}

func timeStream(service any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	ctx, end := startTimeline(stream.Context())
	defer end()
	return handler(service, timedStream{stream, ctx})
}

type timedStream struct {
	grpc.ServerStream
	ctx context.Context
}

func (s timedStream) Context() context.Context { return s.ctx }
