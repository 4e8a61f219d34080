// Package ledger keeps an entry for each stored session in the bucket, and the claims
// on its generations, so that neither is lost with the database.
package ledger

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

// Server implements LedgerService.
type Server struct {
	snapshotterv1.UnimplementedLedgerServiceServer
	Objects *bucket.Bucket
	Keyring *seal.Keyring
}

func ownerOf(session *snapshotterv1.SessionRef) (bucket.Owner, error) {
	if !bucket.IsOrganisation(session.GetOrganisation()) || !ids.Session.Is(session.GetSessionId()) {
		return "", status.Errorf(codes.InvalidArgument, "%.200q is not an organisation and a session's id", session)
	}
	return bucket.OwnerOf(session.GetOrganisation()), nil
}

// update replaces an object by what next makes of it, unless that is nil. An absent
// object is nil too.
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

// PutEntry implements LedgerService.
func (s Server) PutEntry(ctx context.Context, req *snapshotterv1.PutEntryRequest) (*snapshotterv1.PutEntryResponse, error) {
	owner, err := ownerOf(req.GetSession())
	if err != nil {
		return nil, err
	}
	secret, err := s.Keyring.Ensure(ctx, owner)
	if err != nil {
		return nil, err
	}
	key := owner.Session(req.GetSession().GetSessionId())
	return &snapshotterv1.PutEntryResponse{}, s.update(ctx, key, func(old []byte) ([]byte, error) {
		var head storedv1.EntryHead
		if err := seal.Decode(key, old, &head); !seal.IsDamaged(err) && (err != nil || head.GetTombstone() || head.GetSerial() >= req.GetSerial()) {
			return nil, err
		}
		return secret.Encode(key, &storedv1.EntryHead{Serial: req.GetSerial()}, &storedv1.Entry{Data: req.GetData()})
	})
}

// GetEntry implements LedgerService.
func (s Server) GetEntry(ctx context.Context, req *snapshotterv1.GetEntryRequest) (*snapshotterv1.GetEntryResponse, error) {
	owner, err := ownerOf(req.GetSession())
	if err != nil {
		return nil, err
	}
	entry, err := s.read(ctx, owner.Session(req.GetSession().GetSessionId()), seal.Keys{})
	return &snapshotterv1.GetEntryResponse{Data: entry.GetData()}, err
}

// DeleteEntry implements LedgerService.
func (s Server) DeleteEntry(ctx context.Context, req *snapshotterv1.DeleteEntryRequest) (*snapshotterv1.DeleteEntryResponse, error) {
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
	return &snapshotterv1.DeleteEntryResponse{}, s.Objects.Delete(ctx, owner.Claim(id))
}

// ListEntries implements LedgerService.
func (s Server) ListEntries(_ *snapshotterv1.ListEntriesRequest, stream grpc.ServerStreamingServer[snapshotterv1.ListEntriesResponse]) error {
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
		if err := stream.Send(&snapshotterv1.ListEntriesResponse{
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

// ClaimGeneration implements LedgerService.
func (s Server) ClaimGeneration(ctx context.Context, req *snapshotterv1.ClaimGenerationRequest) (*snapshotterv1.ClaimGenerationResponse, error) {
	owner, err := ownerOf(req.GetSession())
	if err != nil {
		return nil, err
	}
	key, wanted, response := owner.Claim(req.GetSession().GetSessionId()), req.GetClaim(), &snapshotterv1.ClaimGenerationResponse{}
	return response, s.update(ctx, key, func(old []byte) ([]byte, error) {
		var last storedv1.Claim
		// One that is damaged counts as none, or it would bar the session for good.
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
