// Package ownership lets one control plane at a time change a bucket. Two would each delete
// the snapshots that the other still needs.
//
// The bucket names its owner, and every change that a control plane asks for is checked
// against that. A takeover first writes a challenge there, which any check by the owner
// removes. So it succeeds only once the owner has been silent for a while.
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
	errForeign = status.Error(codes.FailedPrecondition, rpc.ForeignStorage)
	errRunning = status.Error(codes.FailedPrecondition, "the control plane that owns the storage is still running: stop it first, or use a copy of the bucket")

	// unguarded lists the calls that any control plane may make. Describe is left out, since
	// schedulers check their ownership by it.
	unguarded = []string{
		snapshotterv1.OwnershipService_TakeOver_FullMethodName,
		snapshotterv1.SnapshotterService_Has_FullMethodName,
		snapshotterv1.SnapshotterService_Abandon_FullMethodName,
		snapshotterv1.SnapshotterService_GetCensus_FullMethodName,
		snapshotterv1.LedgerService_GetEntry_FullMethodName,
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
		if err := s.check(ctx, id); err != nil {
			return nil, err
		}
	}
	return handler(ctx, req)
}

// check also gives a bucket without an owner to the caller, and answers a challenge.
func (s Server) check(ctx context.Context, id string) error {
	for {
		owner, version, err := s.read(ctx)
		switch {
		case err != nil:
			return err
		case version == "":
			err = s.mayClaim(ctx, id)
		case owner.GetControlPlane() != id:
			return errForeign
		case owner.GetChallenge() == "":
			return nil
		default:
			slog.Warn("another control plane has asked for the storage, and is refused")
		}
		if err == nil {
			err = s.write(ctx, version, &storedv1.Ownership{ControlPlane: id})
		}
		if !errors.Is(err, bucket.ErrConflict) {
			return err
		}
	}
}

// mayClaim keeps a new installation out of a bucket that an earlier release has used.
func (s Server) mayClaim(ctx context.Context, id string) error {
	if !strings.HasPrefix(id, rpc.FreshControlPlanePrefix) {
		return nil
	}
	for _, prefix := range []string{bucket.Sessions, bucket.Audit} {
		for _, err := range s.Buckets.InUse().List(ctx, prefix) {
			if _, version, _ := s.read(ctx); version != "" {
				return bucket.ErrConflict // It was claimed, and then used, since the first read.
			}
			return cmp.Or(err, errForeign)
		}
	}
	return nil
}

// TakeOver implements OwnershipService.
func (s Server) TakeOver(ctx context.Context, _ *snapshotterv1.TakeOverRequest) (*snapshotterv1.TakeOverResponse, error) {
	id := rpc.IncomingControlPlane(ctx)
	if id == "" {
		return nil, status.Error(codes.InvalidArgument, "the call names no control plane")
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
				return errRunning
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
	return rpc.Wrap(err, "the storage is not taken over, since this control plane's vault does not open it")
}

// read returns no version if the bucket has no owner.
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
