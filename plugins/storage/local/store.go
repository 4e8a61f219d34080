package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/gofrs/flock"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/plugins/storage"
	storagev1 "github.com/coppice/coppice/proto/coppice/storage/v1"
)

// No key starts with a dot, so these names cannot clash with objects.
const (
	lockName     = ".lock"
	incomingName = ".incoming"
)

type store struct {
	storagev1.UnimplementedStorageServiceServer
	dir string
}

func (s *store) Configure(_ context.Context, setup storage.Setup) error {
	settings := struct {
		Dir string `json:"dir"`
	}{Dir: setup.StateDir}
	if err := setup.Decode(&settings); err != nil {
		return err
	}
	if !filepath.IsAbs(settings.Dir) {
		return status.Errorf(codes.InvalidArgument, "settings: dir must be an absolute path, not %q", settings.Dir)
	}
	s.dir = filepath.Clean(settings.Dir)
	if err := makeDirs(s.path(incomingName)); err != nil {
		return s.toStatus(err)
	}
	return s.toStatus(s.locked(s.sweepIncoming))
}

func (s *store) path(key string) string {
	return filepath.Join(s.dir, key)
}

// locked runs change while no other process or call changes the directory tree.
func (s *store) locked(change func() error) error {
	lock := flock.New(s.path(lockName))
	if err := lock.Lock(); err != nil {
		return err
	}
	defer lock.Close()
	return change()
}

// toStatus converts a filesystem error to the contract's error.
func (s *store) toStatus(err error) error {
	if _, ok := status.FromError(err); ok {
		return err
	}
	if errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) {
		return status.Errorf(codes.ResourceExhausted, "the disk that holds %s is full: free some space on it, or delete sessions or snapshots", s.dir)
	}
	return status.Errorf(codes.Internal, "local storage: %v", err)
}

func isNotExist(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR)
}

func describe(key string, info fs.FileInfo) *storagev1.Object {
	return &storagev1.Object{
		Key:  key,
		Size: uint64(info.Size()),
		// Inodes are reused, so Put also sets the time to the nanosecond.
		Version:    fmt.Sprintf("%x-%x", info.Sys().(*syscall.Stat_t).Ino, info.ModTime().UnixNano()),
		ModifyTime: timestamppb.New(info.ModTime()),
	}
}

// makeDirs is a durable os.MkdirAll.
func makeDirs(dir string) error {
	if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := makeDirs(filepath.Dir(dir)); err != nil {
		return err
	}
	if err := os.Mkdir(dir, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return syncDir(filepath.Dir(dir))
}

func syncDir(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	defer dir.Close()
	return dir.Sync()
}
