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
	"github.com/coppice/coppice/services/node/internal/autosnapshot"
	"github.com/coppice/coppice/services/node/internal/btrfs"
	"github.com/coppice/coppice/services/node/internal/channel"
	"github.com/coppice/coppice/services/node/internal/diskpressure"
	"github.com/coppice/coppice/services/node/internal/driver"
	"github.com/coppice/coppice/services/node/internal/heartbeat"
	"github.com/coppice/coppice/services/node/internal/images"
	"github.com/coppice/coppice/services/node/internal/network"
	"github.com/coppice/coppice/services/node/internal/pool"
	"github.com/coppice/coppice/services/node/internal/registry"
	"github.com/coppice/coppice/services/node/internal/runtimes"
	"github.com/coppice/coppice/services/node/internal/sandbox"
	"github.com/coppice/coppice/services/node/internal/server"
	"github.com/coppice/coppice/services/node/internal/viewer"
	"github.com/coppice/coppice/services/node/internal/volume"
)

var reap = flag.Bool("reap", false, "end every sandbox of this node, keeping sessions' disks, and exit")

func main() {
	daemon.AllocateHeapBallast()
	daemon.Main("node", run)
}

func run(ctx context.Context, settings config.Config) error {
	if os.Geteuid() != 0 {
		return errors.New("the node service needs root")
	}
	syscall.Umask(0o027)

	filesystem, err := btrfs.Open(settings.Node.VolumeDir)
	if err != nil {
		return err
	}
	vol, err := volume.Open(settings.Node.VolumeDir, filesystem, uint64(settings.Node.MinFreeDisk))
	if err != nil {
		return err
	}
	records, err := sandbox.ReadRecords(vol)
	if err != nil {
		return err
	}
	host := &sandbox.Host{Config: settings.Node, Volume: vol, InFleet: settings.Fleet.Joined(), ReportRequests: make(chan struct{}, 1)}
	host.ListenForGuest = func(path string) (sandbox.GuestChannel, error) {
		return channel.Listen(path, settings.Node.GuestTimeout)
	}
	if err := os.MkdirAll(settings.Node.RunDir, 0o700); err != nil {
		return fmt.Errorf("node.run_dir: %w", err)
	}
	if host.Driver, err = driver.Choose(ctx, settings, vol, records.Driver()); err != nil {
		return err
	}
	defer host.Driver.Close()
	cgroups, err := cgroup.Open(settings.Node.Cgroup)
	if err != nil {
		return err
	}
	slots := &network.Slots{RunDir: settings.Node.RunDir, Device: host.Driver.GetNetworkDevice(), GatewaySocket: settings.Gateway.WireListen}
	host.Cgroups, host.Network = cgroups, slots
	if *reap {
		return errors.Join(host.StopAll(records), cgroups.RemoveTree())
	}
	if host.Runtimes, err = runtimes.Open(vol.RuntimesDir(), host.Driver.Runtime, settings.Node.Runtimes); err != nil {
		return vol.ExplainFullDisk(err)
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
	slots.Gateway = gatewayv1.NewGatewayServiceClient(gateway)
	host.CACertificate = cachedCACertificate(credentialsv1.NewGrantServiceClient(plane.Credentials))

	adopted, err := host.Adopt(ctx, records)
	if err != nil {
		return err
	}
	slog.Info("started", "isolation", host.Driver.Name, "reason", host.Driver.Reason, "runtime", host.Runtimes.Installed, "adopted", len(adopted))
	return serve(ctx, settings, plane, host, adopted)
}

// serve assembles the node's parts, and runs its API and background loops until ctx ends.
func serve(ctx context.Context, settings config.Config, plane mtls.ControlPlane, host *sandbox.Host, adopted []*sandbox.Sandbox) error {
	snapshotter, err := rpc.Dial(settings.Snapshotter.Listen)
	if err != nil {
		return err
	}
	imageStore := &images.Images{NodeID: settings.Node.ID, Volume: host.Volume, Runtimes: host.Runtimes, Snapshotter: snapshotterv1.NewSnapshotterServiceClient(snapshotter)}
	templates, err := importTemplates(host.Volume, settings.Node)
	if err != nil {
		return err
	}
	warmPool, err := pool.New(host, imageStore)
	if err != nil {
		return err
	}
	capacity, err := registry.MeasureCapacity(host.Volume)
	if err != nil {
		return err
	}
	sandboxes := registry.New(host, capacity, adopted)
	var lease *heartbeat.Lease
	if host.InFleet {
		lease = &heartbeat.Lease{}
	}
	reporter := &heartbeat.Reporter{
		Fleet: nodev1.NewFleetServiceClient(plane.Scheduler), Host: host, Registry: sandboxes, Pool: warmPool, Images: imageStore, Lease: lease,
	}
	ticks, err := autosnapshot.New(settings.Node.ID, sandboxes, host.Volume)
	if err != nil {
		return err
	}
	api := &server.Server{
		Host: host, Registry: sandboxes, Pool: warmPool, Images: imageStore, Reporter: reporter, Ticks: ticks, Lease: lease,
		Viewers: viewer.New(viewer.BootOn(host, imageStore, sandboxes.Find)),
	}
	listener, err := rpc.Listen(settings.Node.Listen)
	if err != nil {
		return err
	}

	group, ctx := errgroup.WithContext(ctx)
	background := func(loop func()) { group.Go(func() error { loop(); return nil }) }
	info := heartbeat.NodeInfo{Address: settings.Node.Listen, StoresLocally: settings.Snapshotter.Storage.Name == "local", Templates: templates}
	if host.InFleet {
		remote, err := net.Listen("tcp", settings.Fleet.NodeListen)
		if err != nil {
			return fmt.Errorf("fleet.node_listen: %w", err)
		}
		info = heartbeat.NodeInfo{Address: cmp.Or(settings.Fleet.NodeAddress, remote.Addr().String()), StorageProblem: "its storage has not answered yet"}
		group.Go(func() error { return rpc.Serve(ctx, api.GRPC(plane.Certificate.ServeOnly(mtls.Scheduler)), remote) })
		background(func() { lease.FenceExpired(ctx, sandboxes.All) })
	}
	reporter.UpdateInfo(func(current *heartbeat.NodeInfo) { *current = info })
	telemetry.OnScrape(reporter.CollectMetrics)
	group.Go(func() error { return rpc.Serve(ctx, api.GRPC(rpc.LargeReads), listener) })
	background(func() { warmPool.Run(ctx) })
	background(func() { diskpressure.PauseWriters(ctx, host.Volume, sandboxes.All) })
	background(func() { diskpressure.Reclaim(ctx, host.Volume) })
	background(func() { host.Volume.SweepStaging(ctx) })
	background(func() { imageStore.Evict(ctx) })
	background(func() { reporter.Run(ctx) })
	background(func() { ticks.Run(ctx, reporter.Fleet) })
	background(func() { reporter.ReportUsage(ctx, settings.Usage.Interval) })
	background(func() { watchStorage(ctx, reporter, imageStore, templates, host.InFleet) })
	return group.Wait()
}
