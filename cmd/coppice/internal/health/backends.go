package health

import (
	"context"
	"fmt"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/cmd/coppice/internal/stack"
	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/rpc"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
)

// storageTimeout is longer than the snapshotter's own retries, so that its error is the one
// reported.
const storageTimeout = 30 * time.Second

// CheckStorage has the running snapshotter read its bucket, and check that the bucket belongs to
// this stack.
func CheckStorage(ctx context.Context, s *stack.Stack, conf config.Config) (string, error) {
	var options []grpc.DialOption
	// During a restore the storage still belongs to the old control plane, so ownership is not checked.
	if !conf.Fleet.Joined() && !stack.Exists(s.RestoreMarker()) {
		db, err := database.Open(conf.Redis)
		if err != nil {
			return "", err
		}
		defer db.Close()
		options = append(options, rpc.SendControlPlane(db.ControlPlane))
	}
	conn, err := rpc.Dial(s.Address(stack.Snapshotter), options...)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, storageTimeout)
	defer cancel()
	if _, err := snapshotterv1.NewSnapshotterServiceClient(conn).Describe(ctx, &snapshotterv1.DescribeRequest{}); err != nil {
		return "", fmt.Errorf("the storage does not work, so nothing can be suspended: %s", status.Convert(err).Message())
	}
	return conf.Snapshotter.Storage.Name + " answers", nil
}

// RedisRisks lists the settings by which an external Redis could lose data.
func RedisRisks(ctx context.Context, s *stack.Stack, conf config.Config) ([]string, error) {
	if conf.Fleet.Joined() || s.Runs(conf, stack.Redis) {
		return nil, nil
	}
	db, err := database.Open(conf.Redis)
	if err != nil {
		return nil, err
	}
	defer db.Close()
	risks, err := db.DurabilityWarnings(ctx)
	if err != nil {
		return nil, fmt.Errorf("%s: check redis.url and redis.mode", status.Convert(err).Message())
	}
	return risks, db.CheckVersion(ctx)
}
