package client

import (
	"context"

	"google.golang.org/grpc/stats"
)

// metadataListener sees response metadata as soon as it arrives. The caller of a unary method
// would see it only after the call has finished.
type metadataListener struct{}

func (metadataListener) HandleRPC(ctx context.Context, event stats.RPCStats) {
	switch event := event.(type) {
	case *stats.InHeader:
		noticeHold(ctx, event.Header)
		noticeLoss(ctx, event.Header)
	case *stats.InTrailer:
		noticeLoss(ctx, event.Trailer)
	}
}

func (metadataListener) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context { return ctx }

func (metadataListener) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context {
	return ctx
}

func (metadataListener) HandleConn(context.Context, stats.ConnStats) {}
