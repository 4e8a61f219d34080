package guestproxy

import (
	"fmt"

	"google.golang.org/grpc"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/coppice/coppice/internal/payload"
)

// maxEntries is several times the length of any honest reply. Without it, a guest could fit two
// million empty entries in one message, which would decode to hundreds of megabytes.
const maxEntries = 16_384

var withGuestCodec = grpc.ForceCodecV2(guestCodec{})

// guestCodec counts a reply's entries before it decodes them.
type guestCodec struct{ payload.Codec }

func (guestCodec) Unmarshal(data mem.BufferSlice, reply any) error {
	buffer := data.MaterializeToBuffer(payload.Pool)
	defer buffer.Free()
	for rest, entries := buffer.ReadOnlyData(), 0; len(rest) > 0; entries++ {
		_, _, size := protowire.ConsumeField(rest)
		if size < 0 {
			return protowire.ParseError(size)
		}
		if entries == maxEntries {
			return fmt.Errorf("the sandbox's guest daemon sent over %d entries at once", maxEntries)
		}
		rest = rest[size:]
	}
	return payload.Unmarshal(buffer.ReadOnlyData(), reply)
}
