// Package server is the snapshotter's gRPC API.
package server

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"path/filepath"
	"regexp"
	"syscall"

	"golang.org/x/sync/semaphore"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/config"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
	"github.com/coppice/coppice/services/snapshotter/internal/garbage"
	"github.com/coppice/coppice/services/snapshotter/internal/image"
	"github.com/coppice/coppice/services/snapshotter/internal/migration"
	"github.com/coppice/coppice/services/snapshotter/internal/seal"
)

const (
	// Calls beyond these limits wait, which bounds memory.
	maxStores           = 3
	maxBackgroundStores = 1
	maxFetches          = 4

	maxNameLength = 512
)

var namePattern = regexp.MustCompile(`^[A-Za-z0-9-]{1,128}(/[A-Za-z0-9-]{1,128})*$`)

// Server implements SnapshotterService.
type Server struct {
	snapshotterv1.UnimplementedSnapshotterServiceServer
	images                            *image.Repository
	keyring                           *seal.Keyring
	collector                         *garbage.Collector
	buckets                           *migration.Buckets
	settings                          config.Snapshotter
	stores, backgroundStores, fetches *semaphore.Weighted
	activeTransfers                   activeTransfers
}

// New returns a server. It wakes collector after any call that may have left garbage.
func New(settings config.Snapshotter, buckets *migration.Buckets, images *image.Repository, keyring *seal.Keyring, collector *garbage.Collector) *Server {
	return &Server{
		settings: settings, buckets: buckets, images: images, keyring: keyring, collector: collector,
		stores: semaphore.NewWeighted(maxStores), backgroundStores: semaphore.NewWeighted(maxBackgroundStores), fetches: semaphore.NewWeighted(maxFetches),
	}
}

// Store implements SnapshotterService.
func (s *Server) Store(ctx context.Context, req *snapshotterv1.StoreRequest) (*snapshotterv1.StoreResponse, error) {
	if err := s.buckets.Check(ctx); err != nil {
		return nil, err
	}
	slots, store := s.stores, s.images.Store
	if req.GetBackground() {
		slots, store = s.backgroundStores, s.images.StoreInBackground
	}
	uploaded, err := s.transfer(ctx, req, slots, store)
	if err != nil {
		s.collector.Wake()
		return nil, err
	}
	return &snapshotterv1.StoreResponse{UploadedBytes: uploaded}, nil
}

// Fetch implements SnapshotterService.
func (s *Server) Fetch(ctx context.Context, req *snapshotterv1.FetchRequest) (*snapshotterv1.FetchResponse, error) {
	finalDir := req.GetFinalDir()
	if finalDir != "" && !filepath.IsAbs(finalDir) {
		return nil, status.Errorf(codes.InvalidArgument, "the final directory must be an absolute path, not %.200q", finalDir)
	}
	downloaded, err := s.transfer(ctx, req, s.fetches, func(ctx context.Context, local image.Local, relatives []image.Local) (uint64, error) {
		return s.images.Fetch(ctx, local, relatives, finalDir)
	})
	return &snapshotterv1.FetchResponse{DownloadedBytes: downloaded}, err
}

// Has implements SnapshotterService.
func (s *Server) Has(ctx context.Context, req *snapshotterv1.HasRequest) (*snapshotterv1.HasResponse, error) {
	ref, err := parseRef(req.GetRef())
	if err != nil {
		return nil, err
	}
	stored, err := s.images.Has(ctx, ref)
	return &snapshotterv1.HasResponse{Stored: stored}, err
}

// Delete implements SnapshotterService.
func (s *Server) Delete(ctx context.Context, req *snapshotterv1.DeleteRequest) (*snapshotterv1.DeleteResponse, error) {
	ref, err := parseRef(req.GetRef())
	if err != nil {
		return nil, err
	}
	// Most ticks are deleted without ever having been stored.
	found, err := s.images.Delete(ctx, ref)
	if found {
		s.collector.Wake()
	}
	return &snapshotterv1.DeleteResponse{}, err
}

// RewrapKeys implements SnapshotterService.
func (s *Server) RewrapKeys(ctx context.Context, req *snapshotterv1.RewrapKeysRequest) (*snapshotterv1.RewrapKeysResponse, error) {
	if org := req.GetOrganisation(); org != "" {
		if err := cmp.Or(checkOrganisation(org), s.buckets.Check(ctx)); err != nil {
			return nil, err
		}
		return &snapshotterv1.RewrapKeysResponse{Total: 1}, s.keyring.Rewrap(ctx, bucket.OwnerOf(org))
	}
	total, moved, err := s.keyring.RewrapAll(ctx)
	return &snapshotterv1.RewrapKeysResponse{Total: total, Moved: moved}, err
}

// Describe implements SnapshotterService.
func (s *Server) Describe(ctx context.Context, _ *snapshotterv1.DescribeRequest) (*snapshotterv1.DescribeResponse, error) {
	if err := s.buckets.Check(ctx); err != nil {
		return nil, err
	}
	id, err := s.buckets.ID(ctx)
	return &snapshotterv1.DescribeResponse{StorageId: id}, err
}

// GetStoredBytes implements SnapshotterService.
func (s *Server) GetStoredBytes(context.Context, *snapshotterv1.GetStoredBytesRequest) (*snapshotterv1.GetStoredBytesResponse, error) {
	bytes, listedAt := s.collector.Usage.Bytes()
	response := &snapshotterv1.GetStoredBytesResponse{Bytes: map[string]uint64{}}
	for owner, count := range bytes {
		response.Bytes[owner.Organisation()] = count
	}
	if !listedAt.IsZero() {
		response.Time = timestamppb.New(listedAt)
	}
	return response, nil
}

// Migrate implements SnapshotterService.
func (s *Server) Migrate(ctx context.Context, _ *snapshotterv1.MigrateRequest) (*snapshotterv1.MigrateResponse, error) {
	var progress migration.Progress
	if s.buckets.Previous != nil {
		if err := s.buckets.Migrate(ctx, &progress); err != nil {
			return nil, err
		}
	}
	return &snapshotterv1.MigrateResponse{Result: &coppicev1.MigrateStorageResponse{
		Storage: s.settings.Storage.Name, PreviousStorage: s.settings.PreviousStorage.Name,
		Objects: &coppicev1.MigrationCount{Total: progress.Total.Load(), Moved: progress.Moved.Load()}, MovedBytes: progress.MovedBytes.Load(),
	}}, nil
}

type transferRequest interface {
	GetImage() *snapshotterv1.LocalImage
	GetRelatives() []*snapshotterv1.LocalImage
}

func (s *Server) transfer(ctx context.Context, req transferRequest, slots *semaphore.Weighted,
	move func(context.Context, image.Local, []image.Local) (uint64, error),
) (uint64, error) {
	local, err := parseLocal(req.GetImage())
	if err != nil {
		return 0, err
	}
	relatives := make([]image.Local, len(req.GetRelatives()))
	for i, relative := range req.GetRelatives() {
		if relatives[i], err = parseLocal(relative); err != nil {
			return 0, err
		}
	}
	ctx, done := s.activeTransfers.add(ctx, local.Owner.Organisation())
	defer done()
	var moved uint64
	if err = slots.Acquire(ctx, 1); err == nil {
		defer slots.Release(1)
		moved, err = move(ctx, local, relatives)
	}
	if err != nil && errors.Is(context.Cause(ctx), errKeyRevoked) {
		err = errKeyRevoked
	}
	return moved, toStatus(ctx, err, local.Dir)
}

func parseLocal(local *snapshotterv1.LocalImage) (image.Local, error) {
	ref, err := parseRef(local.GetRef())
	if err == nil && !filepath.IsAbs(local.GetDir()) {
		err = status.Errorf(codes.InvalidArgument, "the directory of %s must be an absolute path, not %.200q", ref.Name, local.GetDir())
	}
	return image.Local{Ref: ref, Dir: local.GetDir()}, err
}

func checkOrganisation(org string) error {
	if org != "" && !bucket.IsOrganisation(org) {
		return status.Errorf(codes.InvalidArgument, "%.140q is not a valid organisation name: use up to 128 letters, digits, '-' and '_'", org)
	}
	return nil
}

func parseRef(ref *snapshotterv1.ImageRef) (image.Ref, error) {
	if err := checkOrganisation(ref.GetOrganisation()); err != nil {
		return image.Ref{}, err
	}
	if len(ref.GetName()) > maxNameLength || !namePattern.MatchString(ref.GetName()) {
		return image.Ref{}, status.Errorf(codes.InvalidArgument,
			"%.140q is not a valid image name: use up to %d bytes of slash-separated parts, each of up to 128 letters, digits and '-'", ref.GetName(), maxNameLength)
	}
	return image.Ref{Owner: bucket.OwnerOf(ref.GetOrganisation()), Name: ref.GetName()}, nil
}

// toStatus converts an error of the local filesystem to a gRPC status.
func toStatus(ctx context.Context, err error, dir string) error {
	if _, ok := status.FromError(err); ok {
		return err
	}
	switch {
	case ctx.Err() != nil:
		return status.FromContextError(ctx.Err()).Err()
	case errors.Is(err, syscall.ENOSPC), errors.Is(err, syscall.EDQUOT):
		return status.Errorf(codes.ResourceExhausted, "the disk that holds %s is full: free some space on it, or delete sessions or snapshots", dir)
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ENOTDIR), errors.Is(err, fs.ErrPermission):
		return status.Errorf(codes.FailedPrecondition, "%v: the snapshotter must see %s, and run in the node's group", err, dir)
	default:
		return status.Errorf(codes.Internal, "%s: %v", dir, err)
	}
}
