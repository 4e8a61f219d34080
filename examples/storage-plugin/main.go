// Command coppice-storage-redis is an example of a storage plugin: it keeps each object as a
// hash in a Redis. That holds everything in memory, so it is for learning from, not for use.
package main

import (
	"context"
	"errors"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/storage"
	storagev1 "github.com/coppice/coppice/proto/coppice/storage/v1"
)

// index is a sorted set of the keys. No object's key begins with a dot.
const index = ".index"

type store struct {
	storagev1.UnimplementedStorageServiceServer
	redis *redis.Client
}

func main() {
	storage.Serve(&store{})
}

func (s *store) Configure(_ context.Context, setup storage.Setup) error {
	var settings struct {
		URL string `json:"url"`
	}
	if err := setup.Decode(&settings); err != nil {
		return err
	}
	options, err := redis.ParseURL(settings.URL)
	if err != nil {
		return status.Error(codes.InvalidArgument, "settings: url must be redis://, rediss:// or unix://")
	}
	// Coppice repeats calls itself. A conditional write that the library repeated would lose to itself.
	options.MaxRetries, options.ReadTimeout, options.ContextTimeoutEnabled = -1, -1, true
	s.redis = redis.NewClient(options)
	return nil
}

// failure gives an error of Redis the contract's code.
func failure(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, redis.Nil):
		return status.Error(codes.NotFound, "there is no such object")
	case redis.IsOOMError(err):
		return status.Error(codes.ResourceExhausted, "the Redis is full")
	}
	return status.Errorf(codes.Unavailable, "redis: %v", err)
}
