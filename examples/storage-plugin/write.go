package main

import (
	"bytes"
	"context"
	"crypto/rand"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/storage"
	storagev1 "github.com/coppice/coppice/proto/coppice/storage/v1"
)

// maxSize is Redis's limit on a value.
const maxSize = 512 << 20

// put is a script, so that of several hosts that race on one condition, one wins.
var put = redis.NewScript(`
	if ARGV[1] ~= 'any' and ARGV[1] ~= (redis.call('HGET', KEYS[1], 'version') or 'none') then
		return 0
	end
	redis.call('HSET', KEYS[1], 'version', ARGV[2], 'data', ARGV[3], 'size', #ARGV[3], 'time', redis.call('TIME')[1])
	redis.call('ZADD', KEYS[2], 0, KEYS[1])
	return 1`)

func (s *store) Put(stream storagev1.StorageService_PutServer) error {
	first, err := storage.BeginPut(stream)
	if err != nil {
		return err
	}
	header, expected, version := first.GetHeader(), "any", rand.Text()
	if header.GetSize() > maxSize {
		return status.Error(codes.ResourceExhausted, "Redis holds no object over 512 MiB")
	}
	if header.GetIfAbsent() {
		expected = "none"
	} else if header.GetIfVersion() != "" {
		expected = header.GetIfVersion()
	}
	var data bytes.Buffer
	if err := storage.Receive(&data, first, stream); err != nil {
		return err
	}
	written, err := put.Run(stream.Context(), s.redis, []string{header.GetKey(), index}, expected, version, data.Bytes()).Bool()
	if err != nil {
		return failure(err)
	}
	if !written {
		return status.Errorf(codes.FailedPrecondition, "%s is not as the condition wants it", header.GetKey())
	}
	return stream.SendAndClose(&storagev1.PutResponse{Version: version})
}

func (s *store) Delete(ctx context.Context, req *storagev1.DeleteRequest) (*storagev1.DeleteResponse, error) {
	if len(req.GetKeys()) > storage.MaxBatch {
		return nil, status.Errorf(codes.InvalidArgument, "a delete takes up to %d keys", storage.MaxBatch)
	}
	pipe := s.redis.TxPipeline()
	for _, key := range req.GetKeys() {
		if err := storage.CheckKey(key); err != nil {
			return nil, err
		}
		pipe.Unlink(ctx, key)
		pipe.ZRem(ctx, index, key)
	}
	_, err := pipe.Exec(ctx)
	return &storagev1.DeleteResponse{}, failure(err)
}
