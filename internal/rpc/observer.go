package rpc

import (
	"context"

	"google.golang.org/grpc/metadata"
)

const observerKey = "coppice-observer"

// AsObserver tells a node that the calls made with the result do not count as activity
// of the sandbox, and so do not keep it awake.
func AsObserver(ctx context.Context) context.Context {
	return metadata.AppendToOutgoingContext(ctx, observerKey, "true")
}

// FromObserver reports whether an incoming call was made with AsObserver.
func FromObserver(ctx context.Context) bool {
	return len(metadata.ValueFromIncomingContext(ctx, observerKey)) > 0
}
