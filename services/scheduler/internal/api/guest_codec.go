package api

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
	protocodec "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/peer"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
)

// maxEntries is several times what any answer of a guest's lists. Two million empty
// entries fit in one message, and would decode to hundreds of megabytes.
const maxEntries = 16_384

var withGuestCodec = grpc.ForceCodecV2(guestCodec{encoding.GetCodecV2(protocodec.Name)})

// guestConn calls a guest by way of a connection to its node.
type guestConn struct {
	node *grpc.ClientConn
	// sent says that a call has left this process.
	sent atomic.Bool
}

func (c *guestConn) Invoke(ctx context.Context, method string, req, reply any, options ...grpc.CallOption) error {
	var node peer.Peer
	err := c.node.Invoke(ctx, method, req, reply, append(slices.Clip(options), withGuestCodec, grpc.Peer(&node))...)
	// gRPC names the peer only if it opened a stream to it.
	c.sent.CompareAndSwap(false, node.Addr != nil)
	return err
}

func (c *guestConn) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, options ...grpc.CallOption) (grpc.ClientStream, error) {
	stream, err := c.node.NewStream(ctx, desc, method, append(slices.Clip(options), withGuestCodec)...)
	c.sent.CompareAndSwap(false, err == nil)
	return stream, err
}

// guestCodec counts an answer's entries before it decodes them.
type guestCodec struct{ encoding.CodecV2 }

func (guestCodec) Unmarshal(data mem.BufferSlice, reply any) error {
	whole := data.MaterializeToBuffer(mem.DefaultBufferPool())
	defer whole.Free()
	for rest, entries := whole.ReadOnlyData(), 0; len(rest) > 0; entries++ {
		_, _, size := protowire.ConsumeField(rest)
		if size < 0 {
			return protowire.ParseError(size)
		}
		if entries == maxEntries {
			return fmt.Errorf("the sandbox's guest daemon sent over %d entries at once", maxEntries)
		}
		rest = rest[size:]
	}
	return proto.Unmarshal(whole.ReadOnlyData(), reply.(proto.Message))
}
