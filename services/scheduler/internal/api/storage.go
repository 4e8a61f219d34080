package api

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/rpc"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

type storageService struct {
	coppicev1.UnimplementedStorageServiceServer
	*Backend
}

func (s storageService) MigrateStorage(ctx context.Context, _ *coppicev1.MigrateStorageRequest) (*coppicev1.MigrateStorageResponse, error) {
	for _, node := range s.Fleet.List() {
		if node.GetProblem() == rpc.WrongStorage {
			return nil, status.Errorf(codes.FailedPrecondition, "node %s still writes to other storage: restart it with the new settings first", node.GetId())
		}
	}
	done, err := snapshotterv1.NewSnapshotterServiceClient(s.Snapshotter).Migrate(ctx, &snapshotterv1.MigrateRequest{})
	return done.GetResult(), err
}

func (s storageService) RecoverSessions(ctx context.Context, _ *coppicev1.RecoverSessionsRequest) (*coppicev1.RecoverSessionsResponse, error) {
	if _, err := snapshotterv1.NewOwnershipServiceClient(s.Snapshotter).TakeOver(ctx, &snapshotterv1.TakeOverRequest{}); err != nil {
		return nil, err
	}
	// Let the sessions start as soon as this returns, without waiting for the next storage check.
	defer s.Fleet.SetLockedOut(false)
	return s.Reconciler.RecoverSessions(ctx)
}
