package api

import (
	"context"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

type snapshotService struct {
	coppicev1.UnimplementedSnapshotServiceServer
	*Backend
}

func (s snapshotService) CreateSnapshot(ctx context.Context, req *coppicev1.CreateSnapshotRequest) (*coppicev1.CreateSnapshotResponse, error) {
	snapshot, err := s.Sessions.Snapshot(ctx, organisation(ctx), req)
	return &coppicev1.CreateSnapshotResponse{Snapshot: snapshot}, err
}

func (s snapshotService) GetSnapshot(ctx context.Context, req *coppicev1.GetSnapshotRequest) (*coppicev1.GetSnapshotResponse, error) {
	session, err := requireSession(ctx, req.GetSession())
	if err != nil {
		return nil, err
	}
	snapshot, err := s.Store.Snapshot(ctx, session, req.GetSnapshot())
	return &coppicev1.GetSnapshotResponse{Snapshot: snapshot.GetSnapshot()}, err
}

func (s snapshotService) FindSnapshot(ctx context.Context, req *coppicev1.FindSnapshotRequest) (*coppicev1.FindSnapshotResponse, error) {
	snapshot, err := s.Snapshots.Find(ctx, organisation(ctx), req)
	return &coppicev1.FindSnapshotResponse{Snapshot: snapshot}, err
}

func (s snapshotService) MarkCommand(ctx context.Context, req *coppicev1.MarkCommandRequest) (*coppicev1.MarkCommandResponse, error) {
	return &coppicev1.MarkCommandResponse{}, s.Sessions.BeforeCommand(ctx, organisation(ctx), req.GetSession(), req.GetRequestId(), req.GetCommand(), true)
}

func (s snapshotService) ListSnapshots(ctx context.Context, req *coppicev1.ListSnapshotsRequest) (*coppicev1.ListSnapshotsResponse, error) {
	session, err := requireSession(ctx, req.GetSession())
	if err != nil {
		return nil, err
	}
	page, next, err := s.Store.ListSnapshots(ctx, session, req.GetPageToken(), pageSize(req))
	response := &coppicev1.ListSnapshotsResponse{NextPageToken: next}
	for _, snapshot := range page {
		response.Snapshots = append(response.Snapshots, snapshot.GetSnapshot())
	}
	return response, err
}

func (s snapshotService) DeleteSnapshot(ctx context.Context, req *coppicev1.DeleteSnapshotRequest) (*coppicev1.DeleteSnapshotResponse, error) {
	return &coppicev1.DeleteSnapshotResponse{}, s.Sessions.DeleteSnapshot(ctx, organisation(ctx), req)
}
