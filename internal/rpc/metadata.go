package rpc

import (
	"context"
	"strconv"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// The metadata that services send with their calls to one another.
const (
	organisationKey = "coppice-organisation"
	sessionKey      = "coppice-session"
	generationKey   = "coppice-generation"
	snapshotKey     = "coppice-snapshot"
	observerKey     = "coppice-observer"
	originKey       = "coppice-origin-bin"
)

// WithOrganisation adds an organisation to outgoing calls. The scheduler uses it when it forwards
// public calls to the credentials service.
func WithOrganisation(ctx context.Context, organisation string) context.Context {
	return metadata.AppendToOutgoingContext(ctx, organisationKey, organisation)
}

// IncomingOrganisation returns the organisation sent with WithOrganisation.
func IncomingOrganisation(ctx context.Context) (string, error) {
	values := metadata.ValueFromIncomingContext(ctx, organisationKey)
	if len(values) != 1 || values[0] == "" {
		return "", status.Error(codes.Unauthenticated, "the call names no organisation")
	}
	return values[0], nil
}

// WithSandbox makes the node relay outgoing calls to the guest of the given sandbox.
func WithSandbox(ctx context.Context, sessionID string, generation uint64) context.Context {
	return metadata.AppendToOutgoingContext(ctx, sessionKey, sessionID, generationKey, strconv.FormatUint(generation, 10))
}

// IncomingSandbox returns the sandbox sent with WithSandbox.
func IncomingSandbox(ctx context.Context) (sessionID string, generation uint64, ok bool) {
	sessions := metadata.ValueFromIncomingContext(ctx, sessionKey)
	generations := metadata.ValueFromIncomingContext(ctx, generationKey)
	if len(sessions) != 1 || len(generations) != 1 {
		return "", 0, false
	}
	generation, err := strconv.ParseUint(generations[0], 10, 64)
	return sessions[0], generation, err == nil
}

// WithSnapshot makes the node relay outgoing calls to the guest of a snapshot's viewer.
func WithSnapshot(ctx context.Context, organisation, snapshotID string) context.Context {
	return metadata.AppendToOutgoingContext(WithOrganisation(ctx, organisation), snapshotKey, snapshotID)
}

// IncomingSnapshot returns the snapshot sent with WithSnapshot.
func IncomingSnapshot(ctx context.Context) (organisation, snapshotID string, ok bool) {
	organisation, err := IncomingOrganisation(ctx)
	snapshots := metadata.ValueFromIncomingContext(ctx, snapshotKey)
	if err != nil || len(snapshots) != 1 {
		return "", "", false
	}
	return organisation, snapshots[0], true
}

// WithObserver marks outgoing calls to a node as not counting as activity, so they do not keep the
// sandbox awake.
func WithObserver(ctx context.Context) context.Context {
	return metadata.AppendToOutgoingContext(ctx, observerKey, "true")
}

// IsObserver reports whether an incoming call was made with WithObserver.
func IsObserver(ctx context.Context) bool {
	return len(metadata.ValueFromIncomingContext(ctx, observerKey)) > 0
}

// WithOrigin adds a partial audit record to outgoing calls, which says who caused them and why. Its
// strings must be valid UTF-8.
func WithOrigin(ctx context.Context, origin *coppicev1.AuditRecord) context.Context {
	data, _ := proto.Marshal(origin)
	return metadata.AppendToOutgoingContext(ctx, originKey, string(data))
}

// IncomingOrigin returns the record sent with WithOrigin, or an empty one.
func IncomingOrigin(ctx context.Context) *coppicev1.AuditRecord {
	origin := &coppicev1.AuditRecord{}
	if values := metadata.ValueFromIncomingContext(ctx, originKey); len(values) != 1 || proto.Unmarshal([]byte(values[0]), origin) != nil {
		return &coppicev1.AuditRecord{}
	}
	return origin
}
