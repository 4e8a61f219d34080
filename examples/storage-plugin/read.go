package main

import (
	"cmp"
	"context"
	"slices"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/plugins/storage"
	storagev1 "github.com/coppice/coppice/proto/coppice/storage/v1"
)

// read takes all from one version of an object, since it is one command.
func (s *store) read(ctx context.Context, key string, more ...string) (*storagev1.Object, []byte, error) {
	if err := storage.CheckKey(key); err != nil {
		return nil, nil, err
	}
	var hash struct {
		Version string `redis:"version"`
		Size    uint64 `redis:"size"`
		Time    int64  `redis:"time"`
		Data    []byte `redis:"data"`
	}
	err := s.redis.HMGet(ctx, key, append(more, "version", "size", "time")...).Scan(&hash)
	if err == nil && hash.Version == "" {
		err = redis.Nil
	}
	return &storagev1.Object{Key: key, Size: hash.Size, Version: hash.Version, ModifyTime: &timestamppb.Timestamp{Seconds: hash.Time}}, hash.Data, failure(err)
}

func (s *store) Stat(ctx context.Context, req *storagev1.StatRequest) (*storagev1.StatResponse, error) {
	object, _, err := s.read(ctx, req.GetKey())
	return &storagev1.StatResponse{Object: object}, err
}

func (s *store) Get(req *storagev1.GetRequest, stream storagev1.StorageService_GetServer) error {
	object, data, err := s.read(stream.Context(), req.GetKey(), "data")
	if err != nil {
		return err
	}
	err = stream.Send(&storagev1.GetResponse{Object: object})
	for piece := range slices.Chunk(data[min(req.GetOffset(), object.GetSize()):][:storage.RangeLength(req, object.GetSize())], storage.PieceSize) {
		if err == nil {
			err = stream.Send(&storagev1.GetResponse{Data: piece})
		}
	}
	return err
}

func (s *store) List(ctx context.Context, req *storagev1.ListRequest) (*storagev1.ListResponse, error) {
	start, size := "["+req.GetPrefix(), int64(min(cmp.Or(req.GetPageSize(), storage.MaxBatch), storage.MaxBatch))
	if req.GetPageToken() != "" {
		start = "(" + req.GetPageToken()
	}
	//nolint:staticcheck // Its replacement needs Redis 6.2.
	keys, err := s.redis.ZRangeByLex(ctx, index, &redis.ZRangeBy{Min: start, Max: "(" + req.GetPrefix() + "\xff", Count: size}).Result()
	page := &storagev1.ListResponse{}
	if int64(len(keys)) == size {
		page.NextPageToken = keys[size-1]
	}
	for _, key := range keys {
		if object, _, err := s.read(ctx, key); err == nil {
			page.Objects = append(page.Objects, object)
		} else if status.Code(err) != codes.NotFound {
			return nil, err
		}
	}
	return page, failure(err)
}
