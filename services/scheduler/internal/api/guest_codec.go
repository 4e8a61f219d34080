package api

import (
	"context"
	"fmt"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
	protocodec "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
)

// maxEntries is several times what any answer of a guest's lists. Two million empty
// entries fit in one message, and would decode to hundreds of megabytes.
const maxEntries = 16_384

// workClient calls a guest by way of a connection to its node.
func workClient(node *grpc.ClientConn) guestv1.WorkServiceClient {
	return guestv1.NewWorkServiceClient(guestConn{node, grpc.ForceCodecV2(guestCodec{encoding.GetCodecV2(protocodec.Name)})})
}

// guestConn adds an option to every call.
type guestConn struct {
	node   *grpc.ClientConn
	option grpc.CallOption
}

func (c guestConn) Invoke(ctx context.Context, method string, req, reply any, options ...grpc.CallOption) error {
	return c.node.Invoke(ctx, method, req, reply, append(slices.Clip(options), c.option)...)
}

func (c guestConn) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, options ...grpc.CallOption) (grpc.ClientStream, error) {
	return c.node.NewStream(ctx, desc, method, append(slices.Clip(options), c.option)...)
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
