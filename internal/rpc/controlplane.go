package rpc

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
)

const (
	controlPlaneKey = "coppice-control-plane"

	// FreshControlPlanePrefix starts the id of a control plane that began with an empty Redis. Such
	// a control plane cannot have written a bucket that has sessions but no recorded owner.
	FreshControlPlanePrefix = "new-"
)

// SendControlPlane adds the caller's control plane id to every unary call on a connection to the
// snapshotter, which lets only the bucket's owner change the bucket.
func SendControlPlane(id func(context.Context) (string, error)) grpc.DialOption {
	return grpc.WithChainUnaryInterceptor(func(ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
		own, err := id(ctx)
		if err != nil {
			return err
		}
		return invoke(WithControlPlane(ctx, own), method, req, reply, conn, options...)
	})
}

// WithControlPlane adds a control plane id to outgoing calls.
func WithControlPlane(ctx context.Context, id string) context.Context {
	return metadata.AppendToOutgoingContext(ctx, controlPlaneKey, id)
}

// IncomingControlPlane returns the id sent with WithControlPlane. It is empty for a node's own
// calls.
func IncomingControlPlane(ctx context.Context) string {
	if values := metadata.ValueFromIncomingContext(ctx, controlPlaneKey); len(values) > 0 {
		return values[0]
	}
	return ""
}
