package rpc

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
)

const (
	controlPlaneKey = "coppice-control-plane"

	// NewControlPlane begins the id of a control plane that started with an empty Redis, and
	// so cannot have written a bucket that has sessions but names no owner.
	NewControlPlane = "new-"
)

// AsControlPlane marks the unary calls on a connection to the snapshotter with the caller's
// control plane. The snapshotter lets only the bucket's owner change it.
func AsControlPlane(id func(context.Context) (string, error)) grpc.DialOption {
	return grpc.WithChainUnaryInterceptor(func(ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
		own, err := id(ctx)
		if err != nil {
			return err
		}
		return invoke(WithControlPlane(ctx, own), method, req, reply, conn, options...)
	})
}

// WithControlPlane marks the calls made with the result, as AsControlPlane does.
func WithControlPlane(ctx context.Context, id string) context.Context {
	return metadata.AppendToOutgoingContext(ctx, controlPlaneKey, id)
}

// ControlPlane is the id that an incoming call was marked with. A node's own calls have none.
func ControlPlane(ctx context.Context) string {
	if values := metadata.ValueFromIncomingContext(ctx, controlPlaneKey); len(values) > 0 {
		return values[0]
	}
	return ""
}
