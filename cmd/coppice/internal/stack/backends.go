package stack

import (
	"context"
	"fmt"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/rpc"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
)

// storageTime outlasts the snapshotter's retries, so that it gets to say what failed.
const storageTime = 30 * time.Second

// checkStorage asks a running stack's snapshotter to read its bucket, and whether that is the stack's own.
func (s *stack) checkStorage(ctx context.Context, conf config.Config) (string, error) {
	var options []grpc.DialOption
	// A restore goes on to take the storage over.
	if !conf.Fleet.Joined() && !exists(s.restoringMark()) {
		db, err := database.Open(conf.Redis)
		if err != nil {
			return "", err
		}
		defer db.Close()
		options = append(options, rpc.SendControlPlane(db.ControlPlane))
	}
	conn, err := rpc.Dial(s.address(snapshotter), options...)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, storageTime)
	defer cancel()
	if _, err := snapshotterv1.NewSnapshotterServiceClient(conn).Describe(ctx, &snapshotterv1.DescribeRequest{}); err != nil {
		return "", fmt.Errorf("the storage does not work, so nothing can be suspended: %s", status.Convert(err).Message())
	}
	return conf.Snapshotter.Storage.Name + " answers", nil
}

// redisRisks says how a Redis that is not the stack's own is set to lose data.
func (s *stack) redisRisks(ctx context.Context, conf config.Config) ([]string, error) {
	if conf.Fleet.Joined() || s.runs(conf, redis) {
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
	return risks, nil
}
