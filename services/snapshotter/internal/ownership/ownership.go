// Package ownership lets only one control plane change a bucket. Two would each delete the
// snapshots that the other still needs.
//
// The bucket records its owner, and every change that a control plane asks for is checked against
// that record. A takeover first writes a challenge to the record, and any check by the owner
// removes the challenge. A takeover therefore succeeds only if the owner stays silent for a while.
package ownership

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/rpc"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	storedv1 "github.com/coppice/coppice/proto/coppice/stored/v1"
	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
	"github.com/coppice/coppice/services/snapshotter/internal/migration"
	"github.com/coppice/coppice/services/snapshotter/internal/seal"
)

const (
	// challengeTime spans several of the checks that each scheduler makes.
	challengeTime = 10 * time.Second
	pollEvery     = time.Second
)

var (
	errNotOwner     = status.Error(codes.FailedPrecondition, rpc.ForeignStorage)
	errOwnerRunning = status.Error(codes.FailedPrecondition, "the control plane that owns the storage is still running: stop it first, or use a copy of the bucket")

	// unguarded lists the calls that any control plane may make. Describe is not among them,
	// because schedulers call it to check their ownership.
	unguarded = []string{
		snapshotterv1.OwnershipService_TakeOver_FullMethodName,
		snapshotterv1.SnapshotterService_Has_FullMethodName,
		snapshotterv1.SnapshotterService_CancelTransfers_FullMethodName,
		snapshotterv1.SnapshotterService_GetStoredBytes_FullMethodName,
		snapshotterv1.BucketRecordService_GetRecord_FullMethodName,
		snapshotterv1.ArchiveService_GetSegment_FullMethodName,
		snapshotterv1.ArchiveService_FindLastSegment_FullMethodName,
	}
)

// Server implements OwnershipService, and guards the other services.
type Server struct {
	snapshotterv1.UnimplementedOwnershipServiceServer
	Buckets *migration.Buckets
	Keyring *seal.Keyring
}

// Intercept keeps a control plane from changing a bucket that it does not own.
func (s Server) Intercept(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	if id := rpc.IncomingControlPlane(ctx); id != "" && !slices.Contains(unguarded, info.FullMethod) {
		if err := s.checkOwner(ctx, id); err != nil {
			return nil, err
		}
	}
	return handler(ctx, req)
}

// checkOwner fails unless id owns the bucket. It makes id the owner of a bucket that has none, and
// removes a challenge to the owner.
func (s Server) checkOwner(ctx context.Context, id string) error {
	for {
		owner, version, err := s.read(ctx)
		switch {
		case err != nil:
			return err
		case version == "":
			err = s.mayClaim(ctx, id)
		case owner.GetControlPlane() != id:
			return errNotOwner
		case owner.GetChallenge() == "":
			return nil
		default:
			slog.Warn("refused another control plane's request to take over the storage")
		}
		if err == nil {
			err = s.write(ctx, version, &storedv1.Ownership{ControlPlane: id})
		}
		if !errors.Is(err, bucket.ErrConflict) {
			return err
		}
	}
}

// mayClaim stops a new installation from claiming a bucket that an earlier release used without
// recording an owner.
func (s Server) mayClaim(ctx context.Context, id string) error {
	if !strings.HasPrefix(id, rpc.FreshControlPlanePrefix) {
		return nil
	}
	for _, prefix := range []string{bucket.Sessions, bucket.Audit} {
		for _, err := range s.Buckets.InUse().List(ctx, prefix) {
			if _, version, _ := s.read(ctx); version != "" {
				return bucket.ErrConflict // It was claimed, and then used, since the first read.
			}
			return cmp.Or(err, errNotOwner)
		}
	}
	return nil
}

// TakeOver implements OwnershipService.
func (s Server) TakeOver(ctx context.Context, _ *snapshotterv1.TakeOverRequest) (*snapshotterv1.TakeOverResponse, error) {
	id := rpc.IncomingControlPlane(ctx)
	if id == "" {
		return nil, status.Error(codes.InvalidArgument, "the call has no control plane id")
	}
	for {
		if err := s.takeOver(ctx, id); !errors.Is(err, bucket.ErrConflict) {
			return &snapshotterv1.TakeOverResponse{}, err
		}
	}
}

func (s Server) takeOver(ctx context.Context, id string) error {
	owner, version, err := s.read(ctx)
	if (err != nil && !seal.IsDamaged(err)) || owner.GetControlPlane() == id {
		return err
	}
	if err := s.checkVault(ctx); err != nil {
		return err
	}
	if owner.GetControlPlane() != "" {
		owner.Challenge = rand.Text()
		if err := s.write(ctx, version, owner); err != nil {
			return err
		}
		for range challengeTime / pollEvery {
			if err := rpc.Sleep(ctx, pollEvery); err != nil {
				return err
			}
			var now *storedv1.Ownership
			if now, version, err = s.read(ctx); err != nil || now.GetControlPlane() == id {
				return err
			} else if now.GetChallenge() != owner.GetChallenge() {
				return errOwnerRunning
			}
		}
	}
	if err = s.write(ctx, version, &storedv1.Ownership{ControlPlane: id}); err == nil {
		slog.Warn("took the storage over", "from", owner.GetControlPlane())
	}
	return err
}

// checkVault refuses a takeover by a control plane that could read nothing in the bucket.
func (s Server) checkVault(ctx context.Context) error {
	_, err := s.Buckets.InUse().Version(ctx, bucket.Operator.DataKey())
	if errors.Is(err, bucket.ErrAbsent) {
		return nil
	} else if err == nil {
		_, err = s.Keyring.Load(ctx, bucket.Operator)
	}
	return rpc.Wrap(err, "cannot take over the storage, because this control plane's vault cannot decrypt it")
}

// read returns an empty version if the bucket has no owner.
func (s Server) read(ctx context.Context) (*storedv1.Ownership, string, error) {
	owner := &storedv1.Ownership{}
	object, version, err := seal.Get(ctx, s.Buckets.InUse(), bucket.Ownership)
	if errors.Is(err, bucket.ErrAbsent) {
		return owner, "", nil
	} else if err == nil {
		err = seal.Decode(bucket.Ownership, object, owner)
	}
	return owner, version, err
}

func (s Server) write(ctx context.Context, version string, owner *storedv1.Ownership) error {
	if err := s.Buckets.Check(ctx); err != nil {
		return err
	}
	object, err := seal.Encode(bucket.Ownership, owner)
	if err == nil {
		_, err = s.Buckets.InUse().Swap(ctx, bucket.Ownership, version, object)
	}
	return err
}
