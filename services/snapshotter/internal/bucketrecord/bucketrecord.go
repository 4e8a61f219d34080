// Package bucketrecord keeps a copy of each stored session's record in the bucket, and the claims
// on its generations, so that both survive the loss of Redis.
package bucketrecord

import (
	"context"
	"errors"
	"path"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/ids"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	storedv1 "github.com/coppice/coppice/proto/coppice/stored/v1"
	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
	"github.com/coppice/coppice/services/snapshotter/internal/seal"
)

// Server implements BucketRecordService.
type Server struct {
	snapshotterv1.UnimplementedBucketRecordServiceServer
	Objects *bucket.Bucket
	Keyring *seal.Keyring
}

func ownerOf(session *snapshotterv1.SessionRef) (bucket.Owner, error) {
	if !bucket.IsOrganisation(session.GetOrganisation()) || !ids.Session.Is(session.GetSessionId()) {
		return "", status.Errorf(codes.InvalidArgument, "%.200q has an invalid organisation or session id", session)
	}
	return bucket.OwnerOf(session.GetOrganisation()), nil
}

// update replaces an object with what next returns, unless that is nil. next gets nil if the
// object does not exist.
func (s Server) update(ctx context.Context, key string, next func(old []byte) ([]byte, error)) error {
	for {
		old, version, err := seal.Get(ctx, s.Objects, key)
		if err != nil && !errors.Is(err, bucket.ErrAbsent) {
			return err
		}
		object, err := next(old)
		if object == nil || err != nil {
			return err
		}
		if _, err := s.Objects.Swap(ctx, key, version, object); !errors.Is(err, bucket.ErrConflict) {
			return err
		}
	}
}

// PutRecord implements BucketRecordService.
func (s Server) PutRecord(ctx context.Context, req *snapshotterv1.PutRecordRequest) (*snapshotterv1.PutRecordResponse, error) {
	owner, err := ownerOf(req.GetSession())
	if err != nil {
		return nil, err
	}
	dataKey, err := s.Keyring.Ensure(ctx, owner)
	if err != nil {
		return nil, err
	}
	key := owner.Session(req.GetSession().GetSessionId())
	return &snapshotterv1.PutRecordResponse{}, s.update(ctx, key, func(old []byte) ([]byte, error) {
		var head storedv1.EntryHead
		if err := seal.Decode(key, old, &head); !seal.IsDamaged(err) && (err != nil || head.GetTombstone() || head.GetSerial() >= req.GetSerial()) {
			return nil, err
		}
		return dataKey.Encode(key, &storedv1.EntryHead{Serial: req.GetSerial()}, &storedv1.Entry{Data: req.GetData()})
	})
}

// GetRecord implements BucketRecordService.
func (s Server) GetRecord(ctx context.Context, req *snapshotterv1.GetRecordRequest) (*snapshotterv1.GetRecordResponse, error) {
	owner, err := ownerOf(req.GetSession())
	if err != nil {
		return nil, err
	}
	entry, err := s.read(ctx, owner.Session(req.GetSession().GetSessionId()), seal.Keys{})
	return &snapshotterv1.GetRecordResponse{Data: entry.GetData()}, err
}

// DeleteRecord implements BucketRecordService.
func (s Server) DeleteRecord(ctx context.Context, req *snapshotterv1.DeleteRecordRequest) (*snapshotterv1.DeleteRecordResponse, error) {
	owner, err := ownerOf(req.GetSession())
	if err != nil {
		return nil, err
	}
	id := req.GetSession().GetSessionId()
	tombstone, err := seal.Encode(owner.Session(id), &storedv1.EntryHead{Tombstone: true})
	if err != nil {
		return nil, err
	}
	if _, err := s.Objects.Put(ctx, owner.Session(id), tombstone); err != nil {
		return nil, err
	}
	return &snapshotterv1.DeleteRecordResponse{}, s.Objects.Delete(ctx, owner.Claim(id))
}

// ListRecords implements BucketRecordService.
func (s Server) ListRecords(_ *snapshotterv1.ListRecordsRequest, stream grpc.ServerStreamingServer[snapshotterv1.ListRecordsResponse]) error {
	ctx, keys := stream.Context(), seal.Keys{}
	for found, err := range s.Objects.List(ctx, bucket.Sessions) {
		if err != nil {
			return err
		}
		key := found.GetKey()
		entry, err := s.read(ctx, key, keys)
		if code := status.Code(err); code == codes.Unavailable || ctx.Err() != nil {
			return err
		}
		if entry == nil && err == nil {
			continue
		}
		if err := stream.Send(&snapshotterv1.ListRecordsResponse{
			Session: &snapshotterv1.SessionRef{Organisation: bucket.OwnerIn(key).Organisation(), SessionId: path.Base(key)},
			Data:    entry.GetData(), Problem: status.Convert(err).Message(),
		}); err != nil {
			return err
		}
	}
	return nil
}

// read returns nil for a session that was deleted.
func (s Server) read(ctx context.Context, key string, keys seal.Keys) (*storedv1.Entry, error) {
	object, _, err := seal.Get(ctx, s.Objects, key)
	var head storedv1.EntryHead
	if err == nil {
		err = seal.Decode(key, object, &head)
	}
	if errors.Is(err, bucket.ErrAbsent) || head.GetTombstone() {
		return nil, nil
	}
	owner := bucket.OwnerIn(key)
	if err == nil && keys[owner] == nil {
		keys[owner], err = s.Keyring.Load(ctx, owner)
	}
	if err != nil {
		return nil, err
	}
	entry := &storedv1.Entry{}
	return entry, keys[owner].Decode(key, object, nil, entry)
}

// ClaimGeneration implements BucketRecordService.
func (s Server) ClaimGeneration(ctx context.Context, req *snapshotterv1.ClaimGenerationRequest) (*snapshotterv1.ClaimGenerationResponse, error) {
	owner, err := ownerOf(req.GetSession())
	if err != nil {
		return nil, err
	}
	key, wanted, response := owner.Claim(req.GetSession().GetSessionId()), req.GetClaim(), &snapshotterv1.ClaimGenerationResponse{}
	return response, s.update(ctx, key, func(old []byte) ([]byte, error) {
		var last storedv1.Claim
		// A damaged claim counts as none, or the session could never start again.
		if err := seal.Decode(key, old, &last); err != nil && !seal.IsDamaged(err) {
			return nil, err
		}
		if last.GetGeneration() < wanted.GetGeneration() {
			return seal.Encode(key, &storedv1.Claim{Generation: wanted.GetGeneration(), Node: wanted.GetNode(), Claimant: wanted.GetClaimant()})
		}
		if last.GetGeneration() != wanted.GetGeneration() || last.GetClaimant() != wanted.GetClaimant() {
			response.Rival = &snapshotterv1.Claim{Generation: last.GetGeneration(), Node: last.GetNode(), Claimant: last.GetClaimant()}
		}
		return nil, nil
	})
}
