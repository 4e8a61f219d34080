package client

import (
	"context"

	"google.golang.org/grpc/metadata"
)

// WithReason returns a context whose calls record reason in the audit log.
func WithReason(ctx context.Context, reason string) context.Context {
	if reason == "" {
		return ctx
	}
	return metadata.AppendToOutgoingContext(ctx, "coppice-reason-bin", reason)
}
