// Package archive keeps the segments of audit logs in the bucket. They come encrypted, by a
// key that no snapshotter has.
package archive

import (
	"context"
	"errors"
	"path"
	"strconv"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	storedv1 "github.com/coppice/coppice/proto/coppice/stored/v1"
	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
	"github.com/coppice/coppice/services/snapshotter/internal/migration"
	"github.com/coppice/coppice/services/snapshotter/internal/seal"
)

// Server implements ArchiveService.
type Server struct {
	snapshotterv1.UnimplementedArchiveServiceServer
	Buckets *migration.Buckets
}

// checkOwner validates an organisation. It also refuses a half-migrated bucket, in which part of
// the archive would seem lost.
func (s Server) checkOwner(ctx context.Context, organisation string) (bucket.Owner, error) {
	if !bucket.IsOrganisation(organisation) {
		return "", status.Errorf(codes.InvalidArgument, "%.140q is not a valid organisation name", organisation)
	}
	err := s.Buckets.Check(ctx)
	if status.Code(err) == codes.InvalidArgument { // The settings are at fault, not the call.
		err = status.Error(codes.FailedPrecondition, status.Convert(err).Message())
	}
	return bucket.OwnerOf(organisation), err
}

// PutSegment implements ArchiveService.
func (s Server) PutSegment(ctx context.Context, req *snapshotterv1.PutSegmentRequest) (*snapshotterv1.PutSegmentResponse, error) {
	owner, err := s.checkOwner(ctx, req.GetOrganisation())
	if err != nil {
		return nil, err
	}
	key := owner.Segment(req.GetNumber())
	object, err := seal.Encode(key, &storedv1.AuditSegment{Data: req.GetData()})
	if err == nil {
		_, err = s.Buckets.InUse().Swap(ctx, key, "", object)
	}
	if errors.Is(err, bucket.ErrConflict) {
		return nil, status.Errorf(codes.AlreadyExists, "%s already exists", key)
	}
	return &snapshotterv1.PutSegmentResponse{}, err
}

// GetSegment implements ArchiveService.
func (s Server) GetSegment(ctx context.Context, req *snapshotterv1.GetSegmentRequest) (*snapshotterv1.GetSegmentResponse, error) {
	owner, err := s.checkOwner(ctx, req.GetOrganisation())
	if err != nil {
		return nil, err
	}
	key, segment := owner.Segment(req.GetNumber()), &storedv1.AuditSegment{}
	object, _, err := seal.Get(ctx, s.Buckets.InUse(), key)
	if errors.Is(err, bucket.ErrAbsent) {
		return nil, status.Errorf(codes.NotFound, "the storage has no %s", key)
	} else if err == nil {
		err = seal.Decode(key, object, segment)
	}
	return &snapshotterv1.GetSegmentResponse{Data: segment.GetData()}, err
}

// FindLastSegment implements ArchiveService.
func (s Server) FindLastSegment(ctx context.Context, req *snapshotterv1.FindLastSegmentRequest) (*snapshotterv1.FindLastSegmentResponse, error) {
	owner, err := s.checkOwner(ctx, req.GetOrganisation())
	if err != nil {
		return nil, err
	}
	last := &snapshotterv1.FindLastSegmentResponse{}
	for object, err := range s.Buckets.InUse().List(ctx, owner.Segments()) {
		if err != nil {
			return nil, err
		}
		if number, err := strconv.ParseUint(path.Base(object.GetKey()), 10, 64); err == nil && object.GetKey() == owner.Segment(number) {
			last.Number = max(last.GetNumber(), number)
		}
	}
	return last, nil
}
