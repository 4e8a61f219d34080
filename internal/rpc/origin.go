package rpc

import (
	"context"

	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const originKey = "coppice-origin-bin"

// WithOrigin marks the calls made with the result with who asked for them and why, as the
// beginning of an audit record whose texts are valid UTF-8.
func WithOrigin(ctx context.Context, origin *coppicev1.AuditRecord) context.Context {
	data, _ := proto.Marshal(origin)
	return metadata.AppendToOutgoingContext(ctx, originKey, string(data))
}

// Origin is what an incoming call was marked with by WithOrigin, or else an empty record.
func Origin(ctx context.Context) *coppicev1.AuditRecord {
	origin := &coppicev1.AuditRecord{}
	if values := metadata.ValueFromIncomingContext(ctx, originKey); len(values) != 1 || proto.Unmarshal([]byte(values[0]), origin) != nil {
		return &coppicev1.AuditRecord{}
	}
	return origin
}
