package client

import (
	"context"

	"google.golang.org/grpc/metadata"
)

// WithReason has the calls made with a context tell the audit log why they are made.
func WithReason(ctx context.Context, reason string) context.Context {
	if reason == "" {
		return ctx
	}
	return metadata.AppendToOutgoingContext(ctx, "coppice-reason-bin", reason)
}
