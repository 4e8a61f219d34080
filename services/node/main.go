// Command coppice-node runs sandboxes on one host. It is the only service that
// needs root. Sandboxes outlive it, and it adopts them when it starts again.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"net"
	"os"
	"syscall"

	"golang.org/x/sync/errgroup"

	"github.com/coppice/coppice/internal/cgroup"
	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/daemon"
	"github.com/coppice/coppice/internal/mtls"
	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/internal/telemetry"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	"github.com/coppice/coppice/services/node/internal/driver"
	"github.com/coppice/coppice/services/node/internal/images"
	"github.com/coppice/coppice/services/node/internal/pool"
	"github.com/coppice/coppice/services/node/internal/runtimes"
	"github.com/coppice/coppice/services/node/internal/sandbox"
	"github.com/coppice/coppice/services/node/internal/server"
	"github.com/coppice/coppice/services/node/internal/volume"
)

var reap = flag.Bool("reap", false, "end every sandbox of this node, keeping sessions' disks, and exit")

func main() {
	daemon.CollectLessOften()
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
	host := &sandbox.Host{Config: settings.Node, Volume: vol, Leased: settings.Fleet.Joined(), Changed: make(chan struct{}, 1)}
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
	if host.Runtimes, err = runtimes.Open(vol.RuntimesDir(), host.Driver.Runtime, settings.Node.Runtimes); err != nil {
		return vol.Explain(err)
	}
	host.Driver.Host.Runtimes = host.Runtimes.Policy

	gateway, err := rpc.Dial(settings.Gateway.Listen)
	if err != nil {
		return err
	}
	plane, err := mtls.Connect(ctx, settings)
	if err != nil {
		return err
	}
	host.Gateway, host.WireAddress = gatewayv1.NewGatewayServiceClient(gateway), settings.Gateway.WireListen
	host.Authority = authority(credentialsv1.NewGrantServiceClient(plane.Credentials))

	adopted, err := host.Adopt(ctx, records)
	if err != nil {
		return err
	}
	slog.Info("started", "isolation", host.Driver.Name, "reason", host.Driver.Reason, "runtime", host.Runtimes.Installed, "adopted", len(adopted))
	return serve(ctx, settings, plane, host, adopted)
}

func serve(ctx context.Context, settings config.Config, plane mtls.ControlPlane, host *sandbox.Host, adopted []*sandbox.Sandbox) error {
	snapshotter, err := rpc.Dial(settings.Snapshotter.Listen)
	if err != nil {
		return err
	}
	source := &images.Images{NodeID: settings.Node.ID, Volume: host.Volume, Runtimes: host.Runtimes, Snapshotter: snapshotterv1.NewSnapshotterServiceClient(snapshotter)}
	templates, err := importTemplates(host.Volume, settings.Node)
	if err != nil {
		return err
	}
	warm, err := pool.New(host, source)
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
	facts := server.Facts{Address: settings.Node.Listen, StoresLocally: settings.Snapshotter.Storage.Name == "local", Templates: templates}
	if settings.Fleet.Joined() {
		remote, err := net.Listen("tcp", settings.Fleet.NodeListen)
		if err != nil {
			return fmt.Errorf("fleet.node_listen: %w", err)
		}
		facts = server.Facts{Address: cmp.Or(settings.Fleet.NodeAddress, remote.Addr().String()), StorageProblem: "its storage has not answered yet"}
		group.Go(func() error { return rpc.Serve(ctx, api.GRPC(plane.Certificate.ServeOnly(mtls.Scheduler)), remote) })
		group.Go(func() error { api.GuardLease(ctx); return nil })
	}
	api.Learn(func(known *server.Facts) { *known = facts })
	telemetry.OnScrape(api.Describe)
	group.Go(func() error { return rpc.Serve(ctx, api.GRPC(), listener) })
	group.Go(func() error { warm.Run(ctx); return nil })
	group.Go(func() error { api.GuardSpace(ctx); return nil })
	group.Go(func() error { api.ReclaimSpace(ctx); return nil })
	group.Go(func() error { host.Volume.SweepStaging(ctx); return nil })
	group.Go(func() error { source.Evict(ctx); return nil })
	group.Go(func() error { api.Report(ctx, nodev1.NewFleetServiceClient(plane.Scheduler)); return nil })
	group.Go(func() error {
		api.ReportUsage(ctx, nodev1.NewFleetServiceClient(plane.Scheduler), settings.Usage.Interval)
		return nil
	})
	group.Go(func() error { watchStorage(ctx, api, source, templates, host.Leased); return nil })
	return group.Wait()
}
