package main

import (
	"context"
	"io/fs"
	"os"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/storage"
	storagev1 "github.com/coppice/coppice/proto/coppice/storage/v1"
)

func notFound(key string) error {
	return status.Errorf(codes.NotFound, "there is no object %s", key)
}

func (s *store) Get(req *storagev1.GetRequest, stream storagev1.StorageService_GetServer) error {
	if err := storage.CheckKey(req.GetKey()); err != nil {
		return err
	}
	file, err := os.Open(s.path(req.GetKey()))
	if isNotExist(err) {
		return notFound(req.GetKey())
	}
	if err != nil {
		return s.toStatus(err)
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return s.toStatus(err)
	}
	if info.IsDir() {
		return notFound(req.GetKey())
	}

	object := describe(req.GetKey(), info)
	offset, rest := req.GetOffset(), storage.RangeLength(req, object.GetSize())
	if err := stream.Send(&storagev1.GetResponse{Object: object}); err != nil {
		return err
	}
	for rest > 0 {
		data := make([]byte, min(rest, storage.PieceSize))
		if _, err := file.ReadAt(data, int64(offset)); err != nil {
			return s.toStatus(err)
		}
		if err := stream.Send(&storagev1.GetResponse{Data: data}); err != nil {
			return err
		}
		offset, rest = offset+uint64(len(data)), rest-uint64(len(data))
	}
	return nil
}

func (s *store) Stat(_ context.Context, req *storagev1.StatRequest) (*storagev1.StatResponse, error) {
	if err := storage.CheckKey(req.GetKey()); err != nil {
		return nil, err
	}
	object, err := s.stat(req.GetKey())
	return &storagev1.StatResponse{Object: object}, s.toStatus(err)
}

func (s *store) stat(key string) (*storagev1.Object, error) {
	info, err := os.Stat(s.path(key))
	if isNotExist(err) || (err == nil && info.IsDir()) {
		return nil, notFound(key)
	}
	if err != nil {
		return nil, err
	}
	return describe(key, info), nil
}

func (s *store) List(_ context.Context, req *storagev1.ListRequest) (*storagev1.ListResponse, error) {
	size := int(req.GetPageSize())
	if size == 0 || size > storage.MaxBatch {
		size = storage.MaxBatch
	}
	objects, err := s.walk("", req, size+1, nil)
	if err != nil {
		return nil, s.toStatus(err)
	}
	if len(objects) <= size {
		return &storagev1.ListResponse{Objects: objects}, nil
	}
	return &storagev1.ListResponse{Objects: objects[:size], NextPageToken: objects[size-1].GetKey()}, nil
}

// walk appends the wanted objects under dir, which is empty or ends in a slash,
// until there are limit. The page token is the last key already listed.
func (s *store) walk(dir string, req *storagev1.ListRequest, limit int, objects []*storagev1.Object) ([]*storagev1.Object, error) {
	entries, err := os.ReadDir(s.path(dir))
	if err != nil && (dir == "" || !isNotExist(err)) {
		return nil, err
	}
	for _, key := range wantedKeys(dir, entries, req) {
		if len(objects) == limit {
			break
		}
		if strings.HasSuffix(key, "/") {
			if objects, err = s.walk(key, req, limit, objects); err != nil {
				return nil, err
			}
		} else if object, err := s.stat(key); err == nil {
			objects = append(objects, object)
		} else if status.Code(err) != codes.NotFound {
			return nil, err
		}
	}
	return objects, nil
}

// wantedKeys returns the matching keys in a directory, sorted. Subdirectories end in a slash, so
// that they sort as the keys in them do.
func wantedKeys(dir string, entries []fs.DirEntry, req *storagev1.ListRequest) []string {
	prefix, after := req.GetPrefix(), req.GetPageToken()
	var keys []string
	for _, entry := range entries {
		key := dir + entry.Name()
		if entry.IsDir() {
			key += "/"
		}
		leadsTo := func(other string) bool { return entry.IsDir() && strings.HasPrefix(other, key) }
		hidden := strings.HasPrefix(entry.Name(), ".") || key == "lost+found/"
		if !hidden && (strings.HasPrefix(key, prefix) || leadsTo(prefix)) && (key > after || leadsTo(after)) {
			keys = append(keys, key)
		}
	}
	slices.Sort(keys)
	return keys
}
