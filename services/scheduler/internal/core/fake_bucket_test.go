package core

import (
	"context"
	"path"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
)

// fakeBucket stands in for the snapshotter: it remembers which snapshots are stored, sessions' records, and claims.
type fakeBucket struct {
	snapshotterv1.BucketRecordServiceClient
	snapshotterv1.SnapshotterServiceClient

	// onPutEntry runs while a session's record is being written.
	onPutEntry func()

	mu sync.Mutex
	// disks holds the id of each stored snapshot's disk, by the snapshot's id.
	disks   map[string]string
	entries map[string][]byte
	claims  map[string]*snapshotterv1.Claim
}

func newFakeBucket() *fakeBucket {
	return &fakeBucket{onPutEntry: func() {}, disks: map[string]string{}, entries: map[string][]byte{}, claims: map[string]*snapshotterv1.Claim{}}
}

func (b *fakeBucket) put(snapshotID, disk string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.disks[snapshotID] = disk
}

func (b *fakeBucket) get(snapshotID string) (disk string, stored bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	disk, stored = b.disks[snapshotID]
	return disk, stored
}

func (b *fakeBucket) Has(_ context.Context, req *snapshotterv1.HasRequest, _ ...grpc.CallOption) (*snapshotterv1.HasResponse, error) {
	_, stored := b.get(path.Base(req.GetRef().GetName()))
	return &snapshotterv1.HasResponse{Stored: stored}, nil
}

func (*fakeBucket) Delete(context.Context, *snapshotterv1.DeleteRequest, ...grpc.CallOption) (*snapshotterv1.DeleteResponse, error) {
	return &snapshotterv1.DeleteResponse{}, nil
}

func (b *fakeBucket) PutRecord(_ context.Context, req *snapshotterv1.PutRecordRequest, _ ...grpc.CallOption) (*snapshotterv1.PutRecordResponse, error) {
	b.onPutEntry()
	b.mu.Lock()
	defer b.mu.Unlock()
	b.entries[req.GetSession().GetSessionId()] = req.GetData()
	return &snapshotterv1.PutRecordResponse{}, nil
}

func (b *fakeBucket) GetRecord(_ context.Context, req *snapshotterv1.GetRecordRequest, _ ...grpc.CallOption) (*snapshotterv1.GetRecordResponse, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return &snapshotterv1.GetRecordResponse{Data: b.entries[req.GetSession().GetSessionId()]}, nil
}

func (b *fakeBucket) DeleteRecord(_ context.Context, req *snapshotterv1.DeleteRecordRequest, _ ...grpc.CallOption) (*snapshotterv1.DeleteRecordResponse, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.entries, req.GetSession().GetSessionId())
	return &snapshotterv1.DeleteRecordResponse{}, nil
}

func (b *fakeBucket) ClaimGeneration(_ context.Context, req *snapshotterv1.ClaimGenerationRequest, _ ...grpc.CallOption) (*snapshotterv1.ClaimGenerationResponse, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	id := req.GetSession().GetSessionId()
	if last := b.claims[id]; last.GetGeneration() >= req.GetClaim().GetGeneration() && !proto.Equal(last, req.GetClaim()) {
		return &snapshotterv1.ClaimGenerationResponse{Rival: last}, nil
	}
	b.claims[id] = req.GetClaim()
	return &snapshotterv1.ClaimGenerationResponse{}, nil
}
