package server

import (
	"context"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
)

var errAbandoned = status.Error(codes.FailedPrecondition, "the organisation's encryption key is revoked")

// underWay maps each transfer's context.CancelCauseFunc to its organisation.
type underWay struct{ sync.Map }

// begin returns a context that Abandon ends, and what to call after the transfer.
func (u *underWay) begin(ctx context.Context, org string) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	u.Store(&cancel, org)
	return ctx, func() {
		u.Delete(&cancel)
		cancel(nil)
	}
}

// Abandon implements SnapshotterService.
func (s *Server) Abandon(_ context.Context, req *snapshotterv1.AbandonRequest) (*snapshotterv1.AbandonResponse, error) {
	for cancel, org := range s.underWay.Range {
		if org == req.GetOrganisation() {
			(*cancel.(*context.CancelCauseFunc))(errAbandoned)
		}
	}
	return &snapshotterv1.AbandonResponse{}, nil
}
