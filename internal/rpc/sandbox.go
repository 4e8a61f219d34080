package rpc

import (
	"context"
	"strconv"

	"google.golang.org/grpc/metadata"
)

const (
	sessionKey    = "coppice-session"
	generationKey = "coppice-generation"
)

// ToSandbox addresses the calls made with the result to a sandbox's guest, by
// way of its node.
func ToSandbox(ctx context.Context, sessionID string, generation uint64) context.Context {
	return metadata.AppendToOutgoingContext(ctx, sessionKey, sessionID, generationKey, strconv.FormatUint(generation, 10))
}

// Addressee is the sandbox that an incoming call was addressed to by ToSandbox.
func Addressee(ctx context.Context) (sessionID string, generation uint64, ok bool) {
	sessions := metadata.ValueFromIncomingContext(ctx, sessionKey)
	generations := metadata.ValueFromIncomingContext(ctx, generationKey)
	if len(sessions) != 1 || len(generations) != 1 {
		return "", 0, false
	}
	generation, err := strconv.ParseUint(generations[0], 10, 64)
	return sessions[0], generation, err == nil
}
