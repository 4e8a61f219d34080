package server

import (
	"context"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
)

var errKeyRevoked = status.Error(codes.FailedPrecondition, "the organisation's encryption key is revoked")

// activeTransfers maps each transfer's context.CancelCauseFunc to its organisation.
type activeTransfers struct{ sync.Map }

// add registers a transfer. It returns the transfer's context, and a function to call when it
// ends.
func (u *activeTransfers) add(ctx context.Context, org string) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	u.Store(&cancel, org)
	return ctx, func() {
		u.Delete(&cancel)
		cancel(nil)
	}
}

// CancelTransfers implements SnapshotterService.
func (s *Server) CancelTransfers(_ context.Context, req *snapshotterv1.CancelTransfersRequest) (*snapshotterv1.CancelTransfersResponse, error) {
	for cancel, org := range s.activeTransfers.Range {
		if org == req.GetOrganisation() {
			(*cancel.(*context.CancelCauseFunc))(errKeyRevoked)
		}
	}
	return &snapshotterv1.CancelTransfersResponse{}, nil
}
