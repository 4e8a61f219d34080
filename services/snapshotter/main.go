// The snapshotter moves images between this host and object storage.
package main

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"runtime/debug"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/daemon"
	"github.com/coppice/coppice/internal/mtls"
	"github.com/coppice/coppice/internal/pluginhost"
	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/plugins/storage"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	"github.com/coppice/coppice/services/snapshotter/internal/archive"
	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
	"github.com/coppice/coppice/services/snapshotter/internal/bucketrecord"
	"github.com/coppice/coppice/services/snapshotter/internal/garbage"
	"github.com/coppice/coppice/services/snapshotter/internal/image"
	"github.com/coppice/coppice/services/snapshotter/internal/migration"
	"github.com/coppice/coppice/services/snapshotter/internal/ownership"
	"github.com/coppice/coppice/services/snapshotter/internal/seal"
	"github.com/coppice/coppice/services/snapshotter/internal/server"
)

func main() {
	// The heap is mostly a few large buffers, which are cheap to collect. The default setting
	// would double the memory use.
	debug.SetGCPercent(25)
	daemon.Main("snapshotter", run)
}

func run(ctx context.Context, settings config.Config) error {
	ownSettings := settings.Snapshotter
	if !filepath.IsAbs(ownSettings.StateDir) || (settings.Credentials.Listen == "" && !settings.Fleet.Joined()) {
		return errors.New("the snapshotter needs snapshotter.state_dir, an absolute path, and credentials.listen or fleet.join")
	}
	current, err := startPlugin(settings, ownSettings.Storage)
	if err != nil {
		return err
	}
	defer current.Close()
	buckets := &migration.Buckets{Current: bucket.New(current)}
	if ownSettings.PreviousStorage.Name != "" {
		previous, err := startPlugin(settings, ownSettings.PreviousStorage)
		if err != nil {
			return fmt.Errorf("snapshotter.previous_storage: %w", err)
		}
		defer previous.Close()
		buckets.Previous = bucket.New(previous)
	}
	plane, err := mtls.Connect(ctx, settings)
	if err != nil {
		return err
	}

	objects := buckets.InUse()
	keyring := seal.NewKeyring(objects, credentialsv1.NewKeyServiceClient(plane.Credentials))
	collector := garbage.NewCollector(objects)
	images, err := image.NewRepository(&bucket.Bucket{Backend: collector.Usage}, keyring)
	if err != nil {
		return err
	}
	listener, err := rpc.Listen(ownSettings.Listen)
	if err != nil {
		return err
	}
	records := bucketrecord.Server{Objects: objects, Keyring: keyring}
	// During a migration, other hosts may see only some of the packs that are in use.
	if buckets.Previous == nil {
		go collector.Run(ctx)
	}
	if !settings.Fleet.Joined() {
		go records.SweepTombstones(ctx)
	}

	owner := ownership.Server{Buckets: buckets, Keyring: keyring}
	grpcServer := rpc.NewServer(grpc.MaxRecvMsgSize(rpc.MaxBucketRecord), grpc.ChainUnaryInterceptor(owner.Intercept))
	snapshotterv1.RegisterOwnershipServiceServer(grpcServer, owner)
	snapshotterv1.RegisterSnapshotterServiceServer(grpcServer, server.New(ownSettings, buckets, images, keyring, collector))
	snapshotterv1.RegisterBucketRecordServiceServer(grpcServer, records)
	snapshotterv1.RegisterArchiveServiceServer(grpcServer, archive.Server{Buckets: buckets})
	grpc_health_v1.RegisterHealthServer(grpcServer, health.NewServer())
	return rpc.Serve(ctx, grpcServer, listener)
}

func startPlugin(settings config.Config, plugin config.Plugin) (*pluginhost.Plugin, error) {
	return pluginhost.Start(pluginhost.Find(settings, storage.Contract, plugin, filepath.Join(settings.Snapshotter.StateDir, storage.Contract.Kind+"-"+plugin.Name)))
}
