package api

import (
	"context"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

type snapshots struct {
	coppicev1.UnimplementedSnapshotServiceServer
	*Backend
}

func (s snapshots) CreateSnapshot(ctx context.Context, req *coppicev1.CreateSnapshotRequest) (*coppicev1.CreateSnapshotResponse, error) {
	snapshot, err := s.Sessions.Snapshot(ctx, organisation(ctx), req)
	return &coppicev1.CreateSnapshotResponse{Snapshot: snapshot}, err
}

func (s snapshots) GetSnapshot(ctx context.Context, req *coppicev1.GetSnapshotRequest) (*coppicev1.GetSnapshotResponse, error) {
	session, err := s.Store.Session(ctx, organisation(ctx), req.GetSession())
	if err != nil {
		return nil, err
	}
	snapshot, err := s.Store.Snapshot(ctx, session, req.GetSnapshot())
	return &coppicev1.GetSnapshotResponse{Snapshot: snapshot.GetSnapshot()}, err
}

func (s snapshots) FindSnapshot(ctx context.Context, req *coppicev1.FindSnapshotRequest) (*coppicev1.FindSnapshotResponse, error) {
	snapshot, err := s.Sessions.Find(ctx, organisation(ctx), req)
	return &coppicev1.FindSnapshotResponse{Snapshot: snapshot}, err
}

func (s snapshots) MarkCommand(ctx context.Context, req *coppicev1.MarkCommandRequest) (*coppicev1.MarkCommandResponse, error) {
	return &coppicev1.MarkCommandResponse{}, s.Sessions.BeforeCommand(ctx, organisation(ctx), req.GetSession(), req.GetRequestId(), req.GetCommand(), true)
}

func (s snapshots) ListSnapshots(ctx context.Context, req *coppicev1.ListSnapshotsRequest) (*coppicev1.ListSnapshotsResponse, error) {
	session, err := s.Store.Session(ctx, organisation(ctx), req.GetSession())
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

func (s snapshots) DeleteSnapshot(ctx context.Context, req *coppicev1.DeleteSnapshotRequest) (*coppicev1.DeleteSnapshotResponse, error) {
	return &coppicev1.DeleteSnapshotResponse{}, s.Sessions.DeleteSnapshot(ctx, organisation(ctx), req)
}
