package main

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/storage"
	storagev1 "github.com/coppice/coppice/proto/coppice/storage/v1"
)

func (s *store) Put(stream storagev1.StorageService_PutServer) error {
	first, err := storage.BeginPut(stream)
	if err != nil {
		return err
	}
	header := first.GetHeader()
	file, err := s.createIncoming()
	if err != nil {
		return s.toStatus(err)
	}
	defer file.Close()
	defer os.Remove(file.Name())

	if err := receive(file, first, stream); err != nil {
		return s.toStatus(err)
	}
	info, err := file.Stat()
	if err == nil {
		err = s.locked(func() error { return s.publish(file.Name(), header) })
	}
	if err != nil {
		return s.toStatus(err)
	}
	return stream.SendAndClose(&storagev1.PutResponse{Version: describe(header.GetKey(), info).GetVersion()})
}

// createIncoming returns a file that is locked for as long as its writer lives.
func (s *store) createIncoming() (file *os.File, err error) {
	err = s.locked(func() error {
		if file, err = os.CreateTemp(s.path(incomingName), ""); err != nil {
			return err
		}
		if err := syscall.Flock(int(file.Fd()), syscall.LOCK_EX); err != nil {
			return errors.Join(err, file.Close())
		}
		return nil
	})
	return file, err
}

// sweepIncoming removes what dead writers left.
func (s *store) sweepIncoming() error {
	entries, err := os.ReadDir(s.path(incomingName))
	for _, entry := range entries {
		file, openErr := os.Open(filepath.Join(s.path(incomingName), entry.Name()))
		if openErr != nil {
			continue
		}
		if syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB) == nil {
			_ = os.Remove(file.Name()) // The next start tries again.
		}
		file.Close()
	}
	return err
}

func receive(file *os.File, first *storagev1.PutRequest, stream storagev1.StorageService_PutServer) error {
	if err := storage.Receive(file, first, stream); err != nil {
		return err
	}
	if err := os.Chtimes(file.Name(), time.Time{}, time.Now()); err != nil {
		return err
	}
	return file.Sync()
}

func (s *store) publish(incoming string, header *storagev1.PutHeader) error {
	current, err := s.stat(header.GetKey())
	if err != nil && status.Code(err) != codes.NotFound {
		return err
	}
	if header.GetIfAbsent() && current != nil {
		return status.Errorf(codes.FailedPrecondition, "%s exists already", header.GetKey())
	}
	if want, ok := header.GetCondition().(*storagev1.PutHeader_IfVersion); ok && (current == nil || current.GetVersion() != want.IfVersion) {
		return status.Errorf(codes.FailedPrecondition, "%s is not at version %q", header.GetKey(), want.IfVersion)
	}
	path := s.path(header.GetKey())
	if err := makeDirs(filepath.Dir(path)); err != nil {
		return err
	}
	if err := os.Rename(incoming, path); err != nil {
		return err
	}
	return syncDir(filepath.Dir(path))
}

func (s *store) Delete(_ context.Context, req *storagev1.DeleteRequest) (*storagev1.DeleteResponse, error) {
	if len(req.GetKeys()) > storage.MaxBatch {
		return nil, status.Errorf(codes.InvalidArgument, "delete at most %d objects a call", storage.MaxBatch)
	}
	for _, key := range req.GetKeys() {
		if err := storage.CheckKey(key); err != nil {
			return nil, err
		}
	}
	return &storagev1.DeleteResponse{}, s.toStatus(s.locked(func() error { return s.remove(req.GetKeys()) }))
}

func (s *store) remove(keys []string) error {
	changed := map[string]bool{}
	for _, key := range keys {
		err := syscall.Unlink(s.path(key))
		if isNotExist(err) || errors.Is(err, syscall.EISDIR) {
			continue
		}
		if err != nil {
			return &os.PathError{Op: "remove", Path: s.path(key), Err: err}
		}
		dir := filepath.Dir(s.path(key))
		for dir != s.dir && syscall.Rmdir(dir) == nil {
			delete(changed, dir)
			dir = filepath.Dir(dir)
		}
		changed[dir] = true
	}
	for dir := range changed {
		if err := syncDir(dir); err != nil {
			return err
		}
	}
	return nil
}
