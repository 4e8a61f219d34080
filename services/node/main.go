// Command coppice-node runs sandboxes on one host. It is the only service that
// needs root. Sandboxes outlive it, and it adopts them when it starts again.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"syscall"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/baseimage"
	"github.com/coppice/coppice/internal/cgroup"
	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/daemon"
	"github.com/coppice/coppice/internal/rpc"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	"github.com/coppice/coppice/services/node/internal/driver"
	"github.com/coppice/coppice/services/node/internal/images"
	"github.com/coppice/coppice/services/node/internal/pool"
	"github.com/coppice/coppice/services/node/internal/sandbox"
	"github.com/coppice/coppice/services/node/internal/server"
	"github.com/coppice/coppice/services/node/internal/volume"
)

var reap = flag.Bool("reap", false, "end every sandbox of this node, keeping sessions' disks, and exit")

func main() {
	daemon.Main("node", run)
}

func run(ctx context.Context, settings config.Config) error {
	if os.Geteuid() != 0 {
		return errors.New("the node service needs root")
	}
	syscall.Umask(0o027)

	vol, err := volume.Open(settings.Node.VolumeDir, uint64(settings.Node.MinFreeDisk))
	if err != nil {
		return err
	}
	records, err := sandbox.ReadRecords(vol)
	if err != nil {
		return err
	}
	host := &sandbox.Host{Config: settings.Node, Volume: vol, Changed: make(chan struct{}, 1)}
	if err := os.MkdirAll(settings.Node.RunDir, 0o700); err != nil {
		return fmt.Errorf("node.run_dir: %w", err)
	}
	if host.Driver, err = driver.Choose(ctx, settings, vol, records.Driver()); err != nil {
		return err
	}
	defer host.Driver.Close()
	if host.Cgroups, err = cgroup.Open(settings.Node.Cgroup); err != nil {
		return err
	}
	if *reap {
		return host.StopAll(records)
	}

	gateway, err := rpc.Dial(settings.Gateway.Listen)
	if err != nil {
		return err
	}
	credentials, err := rpc.Dial(settings.Credentials.Listen)
	if err != nil {
		return err
	}
	host.Gateway, host.WireAddress = gatewayv1.NewGatewayServiceClient(gateway), settings.Gateway.WireListen
	host.Authority = authority(credentialsv1.NewGrantServiceClient(credentials))

	adopted, err := host.Adopt(ctx, records)
	if err != nil {
		return err
	}
	slog.Info("started", "isolation", host.Driver.Name, "reason", host.Driver.Reason, "adopted", len(adopted))
	return serve(ctx, settings, host, adopted)
}

func serve(ctx context.Context, settings config.Config, host *sandbox.Host, adopted []*sandbox.Sandbox) error {
	snapshotter, err := rpc.Dial(settings.Snapshotter.Listen)
	if err != nil {
		return err
	}
	scheduler, err := rpc.Dial(settings.Scheduler.FleetListen)
	if err != nil {
		return err
	}
	source := &images.Images{Volume: host.Volume, Snapshotter: snapshotterv1.NewSnapshotterServiceClient(snapshotter)}

	templates := map[string]*nodev1.Template{}
	if settings.Node.BaseImage != "" {
		if templates["base"], err = importBase(host.Volume, settings.Node.BaseImage); err != nil {
			return fmt.Errorf("node.base_image: %w", err)
		}
	}
	size := settings.Scheduler.DefaultSize
	warm, err := pool.New(host, source, pool.Shape{
		TemplateDigest: templates["base"].GetDigest(),
		CPUs:           size.CPUs,
		MemoryBytes:    uint64(size.Memory),
		DiskBytes:      uint64(size.Disk),
	})
	if err != nil {
		return err
	}
	api, err := server.New(host, warm, source, adopted)
	if err != nil {
		return err
	}
	listener, err := rpc.Listen(settings.Node.Listen)
	if err != nil {
		return err
	}

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return rpc.Serve(ctx, api.GRPC(), listener) })
	group.Go(func() error { warm.Run(ctx); return nil })
	group.Go(func() error { api.GuardSpace(ctx); return nil })
	group.Go(func() error { api.ReclaimSpace(ctx); return nil })
	group.Go(func() error { source.Evict(ctx); return nil })
	group.Go(func() error {
		api.Report(ctx, nodev1.NewFleetServiceClient(scheduler), templates, settings.Snapshotter.Storage.Name == "local")
		return nil
	})
	for _, template := range templates {
		// Stored ahead, so that the first suspend does not wait for it.
		group.Go(func() error {
			if err := source.StoreTemplate(ctx, template.GetDigest()); err != nil && ctx.Err() == nil {
				slog.Warn("could not store a template yet", "error", err)
			}
			return nil
		})
	}
	return group.Wait()
}

func importBase(vol *volume.Volume, path string) (*nodev1.Template, error) {
	stat, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	base := &nodev1.Template{Env: baseimage.Env, User: baseimage.User, Workdir: baseimage.Workdir, CreateTime: timestamppb.New(stat.ModTime())}
	base.Digest, err = vol.Import(path, fmt.Appendf(nil, "%q %q %q", base.GetEnv(), base.GetUser(), base.GetWorkdir()))
	return base, err
}
