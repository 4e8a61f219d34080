// The snapshotter moves images between this host and object storage.
package main

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"runtime/debug"

	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/daemon"
	"github.com/coppice/coppice/internal/pluginhost"
	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/plugins/storage"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
	"github.com/coppice/coppice/services/snapshotter/internal/garbage"
	"github.com/coppice/coppice/services/snapshotter/internal/image"
	"github.com/coppice/coppice/services/snapshotter/internal/seal"
	"github.com/coppice/coppice/services/snapshotter/internal/server"
	"github.com/coppice/coppice/services/snapshotter/internal/tick"
)

// memoryLimit is above what the buffers and caches can hold. Without it Go would
// let the heap grow to twice that.
const memoryLimit = 200 << 20

func main() {
	if os.Getenv("GOMEMLIMIT") == "" {
		debug.SetMemoryLimit(memoryLimit)
	}
	daemon.Main("snapshotter", run)
}

func run(ctx context.Context, settings config.Config) error {
	own := settings.Snapshotter
	if !filepath.IsAbs(own.StateDir) || settings.Credentials.Listen == "" {
		return errors.New("the snapshotter needs snapshotter.state_dir, an absolute path, and credentials.listen")
	}
	plugin, err := pluginhost.Start(pluginhost.Spec{
		Contract: storage.Contract,
		Path:     pluginhost.Path(settings.PluginDir, storage.Contract, own.Storage.Name),
		Settings: own.Storage.Settings,
		StateDir: filepath.Join(own.StateDir, storage.Contract.Kind+"-"+own.Storage.Name),
	})
	if err != nil {
		return err
	}
	defer plugin.Close()
	credentials, err := rpc.Dial(settings.Credentials.Listen)
	if err != nil {
		return err
	}
	defer credentials.Close()

	objects := bucket.New(plugin)
	keyring := seal.NewKeyring(objects, credentialsv1.NewKeyServiceClient(credentials))
	images, err := image.NewRepository(objects, keyring)
	if err != nil {
		return err
	}
	listener, err := rpc.Listen(own.Listen)
	if err != nil {
		return err
	}
	collector := garbage.NewCollector(objects)
	go collector.Run(ctx)
	if err := startTicks(ctx, settings); err != nil {
		return err
	}

	grpcServer := rpc.NewServer()
	snapshotterv1.RegisterSnapshotterServiceServer(grpcServer, server.New(images, keyring, collector))
	grpc_health_v1.RegisterHealthServer(grpcServer, health.NewServer())
	return rpc.Serve(ctx, grpcServer, listener)
}

// startTicks starts the scheduled snapshots, if there is a node beside the snapshotter.
func startTicks(ctx context.Context, settings config.Config) error {
	if settings.Node.Listen == "" {
		return nil
	}
	node, err := rpc.Dial(settings.Node.Listen)
	if err != nil {
		return err
	}
	scheduler, err := rpc.Dial(settings.Scheduler.FleetListen)
	if err != nil {
		return err
	}
	go tick.Run(ctx, nodev1.NewSandboxServiceClient(node), nodev1.NewFleetServiceClient(scheduler))
	return nil
}
