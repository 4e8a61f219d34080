package rpc

import (
	"context"

	"google.golang.org/grpc/metadata"
)

const snapshotKey = "coppice-snapshot"

// ToViewer addresses the calls made with the result to the guest of a snapshot's
// viewer, by way of its node.
func ToViewer(ctx context.Context, organisation, snapshotID string) context.Context {
	return metadata.AppendToOutgoingContext(OnBehalfOf(ctx, organisation), snapshotKey, snapshotID)
}

// Viewed is the snapshot that an incoming call was addressed to by ToViewer.
func Viewed(ctx context.Context) (organisation, snapshotID string, ok bool) {
	organisation, err := Organisation(ctx)
	snapshots := metadata.ValueFromIncomingContext(ctx, snapshotKey)
	if err != nil || len(snapshots) != 1 {
		return "", "", false
	}
	return organisation, snapshots[0], true
}
