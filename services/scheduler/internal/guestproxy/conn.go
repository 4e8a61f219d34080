package guestproxy

import (
	"context"
	"slices"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"
)

// guestConn calls a guest over a connection to its node, and decodes replies with guestCodec.
type guestConn struct {
	node *grpc.ClientConn
	// sent is set once a call has left this process.
	sent atomic.Bool
}

func (c *guestConn) Invoke(ctx context.Context, method string, req, reply any, options ...grpc.CallOption) error {
	var node peer.Peer
	err := c.node.Invoke(ctx, method, req, reply, append(slices.Clip(options), withGuestCodec, grpc.Peer(&node))...)
	// gRPC fills in the peer only if it opened a stream.
	c.sent.CompareAndSwap(false, node.Addr != nil)
	return err
}

func (c *guestConn) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, options ...grpc.CallOption) (grpc.ClientStream, error) {
	stream, err := c.node.NewStream(ctx, desc, method, append(slices.Clip(options), withGuestCodec)...)
	c.sent.CompareAndSwap(false, err == nil)
	return stream, err
}
