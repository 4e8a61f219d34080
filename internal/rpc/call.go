package rpc

import (
	"context"
	"time"

	"google.golang.org/grpc/status"
)

// Sleep waits for d. If ctx ends first, it returns the context's error as a gRPC status.
func Sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return status.FromContextError(ctx.Err()).Err()
	}
}

// WithStepTimeout limits one step of a call to limit, or to a third of the call's remaining time if
// that is less, so that the call can still be answered if the step hangs.
func WithStepTimeout(ctx context.Context, limit time.Duration) (context.Context, context.CancelFunc) {
	if deadline, ok := ctx.Deadline(); ok {
		limit = min(limit, time.Until(deadline)/3)
	}
	return context.WithTimeout(ctx, limit)
}

// Wrap prefixes err's message with action, and keeps its gRPC code and details.
func Wrap(err error, action string) error {
	if err == nil {
		return nil
	}
	s := status.Convert(err).Proto()
	s.Message = action + ": " + s.GetMessage()
	return status.ErrorProto(s)
}
