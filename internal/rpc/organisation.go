package rpc

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

const organisationKey = "coppice-organisation"

// OnBehalfOf marks the calls made with the result as an organisation's. The
// scheduler passes public calls on to the credentials service this way.
func OnBehalfOf(ctx context.Context, organisation string) context.Context {
	return metadata.AppendToOutgoingContext(ctx, organisationKey, organisation)
}

// Organisation is the one that an incoming call was marked with by OnBehalfOf.
func Organisation(ctx context.Context) (string, error) {
	values := metadata.ValueFromIncomingContext(ctx, organisationKey)
	if len(values) != 1 || values[0] == "" {
		return "", status.Error(codes.Unauthenticated, "the call names no organisation")
	}
	return values[0], nil
}
