// Package sandbox puts a sandbox together from a disk, a network slot, a control
// group and a guest channel, and has the isolation driver run it.
package sandbox

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/docker/go-units"
	"golang.org/x/sync/errgroup"

	"github.com/coppice/coppice/internal/cgroup"
	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/netslot"
	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/internal/telemetry"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/node/internal/channel"
	"github.com/coppice/coppice/services/node/internal/driver"
	"github.com/coppice/coppice/services/node/internal/runtimes"
	"github.com/coppice/coppice/services/node/internal/volume"
)

// Host is what all the sandboxes of a node share.
type Host struct {
	Config   config.Node
	Volume   *volume.Volume
	Driver   *driver.Driver
	Runtimes *runtimes.Shelf
	Cgroups  *cgroup.Tree
	Gateway  gatewayv1.GatewayServiceClient
	// WireAddress is where the gateway takes sandboxes' sockets.
	WireAddress string
	// Authority returns the certificate that guests must trust.
	Authority func(context.Context) ([]byte, error)
	// Leased says that the node is one of a fleet, and runs sandboxes only under a lease.
	Leased bool
	// Changed is signalled by Notify.
	Changed chan struct{}
	// LastReadings is added to as sandboxes end.
	LastReadings LastReadings
}

// Notify asks for the node's next report to be sent at once.
func (h *Host) Notify() {
	select {
	case h.Changed <- struct{}{}:
	default:
	}
}

// Spec describes a sandbox to launch.
type Spec struct {
	Size           *coppicev1.Size
	TemplateDigest string
	// From gives the disk, and if WithMemory is set the memory too.
	From       volume.Image
	WithMemory bool
	// GuestKernel says that a guest's kernel has written that disk.
	GuestKernel bool
	// DiskID is the id of that disk, if it is a snapshot's.
	DiskID string
	// Runtime and Compatibility are what that memory was saved under, if not the installed build.
	Runtime       string
	Compatibility map[string]string
}

// Launch starts a sandbox that is nobody's yet, and waits for its guest daemon.
func (h *Host) Launch(ctx context.Context, spec Spec) (*Sandbox, error) {
	if spec.Runtime == "" {
		spec.Runtime, spec.Compatibility = h.Runtimes.Installed, h.Driver.Host.Key
	}
	release, err := h.Runtimes.Use(spec.Runtime, spec.From)
	if err != nil {
		return nil, h.Volume.Explain(err)
	}
	s := h.newSandbox(ids.Sandbox.New(), &recordv1.Sandbox{
		Driver:         h.Driver.Name,
		Size:           spec.Size,
		TemplateDigest: spec.TemplateDigest,
		GuestKernel:    spec.GuestKernel || h.Driver.GetGuestKernel(),
		RuntimeDigest:  spec.Runtime,
		Compatibility:  spec.Compatibility,
		BootId:         bootID(),
	})
	s.releaseRuntime = release
	if err := s.launch(ctx, spec); err != nil {
		s.Discard()
		return nil, h.Volume.Explain(rpc.Wrap(err, "start a sandbox"))
	}
	return s, nil
}

func (s *Sandbox) launch(ctx context.Context, spec Spec) error {
	h := s.host
	if err := s.listen(); err != nil {
		return err
	}
	request := &isolationv1.StartRequest{
		SandboxId:   s.id,
		DiskPath:    s.files().Disk(),
		Resources:   &isolationv1.Resources{Cpus: spec.Size.GetCpus(), MemoryBytes: spec.Size.GetMemoryBytes()},
		GuestPath:   h.Config.GuestPath,
		ChannelPath: h.channelPath(s.id),
		RuntimeDir:  h.Runtimes.Programs(spec.Runtime),
	}
	if spec.WithMemory {
		request.CheckpointDir = spec.From.Memory()
	}

	var parts errgroup.Group
	part := func(name string, do func() error) { parts.Go(func() error { return telemetry.Step(ctx, name, do) }) }
	part("disk", func() (err error) {
		request.DiskGrown, err = s.makeDisk(ctx, spec.From)
		return err
	})
	part("network", func() (err error) {
		request.Network, err = netslot.Create(h.runDir(s.id), h.Driver.GetNetworkDevice())
		return err
	})
	part("control group", func() error {
		group, err := h.Cgroups.Create(s.id, h.limits(spec.Size))
		if err == nil {
			request.CgroupDirs = group.Dirs()
		}
		return err
	})
	if err := parts.Wait(); err != nil {
		return err
	}

	parts.Go(s.openWire)
	parts.Go(func() error {
		started, err := h.Driver.Start(ctx, request)
		s.record.Handle, s.changes = started.GetHandle(), startingFrom(spec, started.GetDiskMark())
		s.noteSaved(saved{image: spec.From, diskID: s.changes.diskID}, true)
		return err
	})
	if err := parts.Wait(); err != nil {
		return err
	}
	go s.watch()
	return telemetry.Step(ctx, "guest connects", func() error { return s.setClock(ctx) })
}

// makeDisk clones a disk, and reports whether it had to grow to the sandbox's size.
func (s *Sandbox) makeDisk(ctx context.Context, from volume.Image) (grown bool, err error) {
	if err := s.host.Volume.CreateSandbox(s.id, from); err != nil {
		return false, err
	}
	size := s.record.GetSize().GetDiskBytes()
	if grown, err = s.files().Enlarge(size); !grown || err != nil {
		return false, err
	}
	if s.record.GetGuestKernel() {
		// Only the guest may touch its filesystem.
		s.grownDisk = size
		return true, nil
	}
	return true, s.files().Resize(ctx, size)
}

func (s *Sandbox) files() volume.Image { return s.host.Volume.Sandbox(s.id) }

// limits leaves headroom over what the guest is told, so that the guest daemon
// ends a greedy command before the host's kernel ends the whole sandbox.
func (h *Host) limits(size *coppicev1.Size) cgroup.Limits {
	return cgroup.Limits{
		CPUs:        size.GetCpus(),
		MemoryBytes: size.GetMemoryBytes() + max(256*units.MiB, size.GetMemoryBytes()/4),
		Processes:   4*h.Config.MaxProcesses + 512,
	}
}

func (h *Host) runDir(id string) string { return filepath.Join(h.Config.RunDir, id) }

func (h *Host) channelPath(id string) string {
	return filepath.Join(h.runDir(id), "channel", "guest.sock")
}

func (s *Sandbox) listen() (err error) {
	path := s.host.channelPath(s.id)
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	s.channel, err = channel.Listen(path, s.host.Config.GuestTimeout)
	return err
}

// stop frees all that a sandbox has but its disk. It tries every part.
func (h *Host) stop(id string) error {
	_, err := h.Driver.Destroy(context.Background(), &isolationv1.DestroyRequest{SandboxId: id})
	err = errors.Join(err, h.Cgroups.Group(id).Remove(), netslot.Remove(h.runDir(id)))
	if err != nil {
		return err
	}
	return os.RemoveAll(h.runDir(id))
}

func (h *Host) remove(id string) error {
	if err := h.stop(id); err != nil {
		return err
	}
	return h.Volume.RemoveSandbox(id)
}

// Discard destroys a sandbox that nobody waits for. What cannot be freed now is
// reaped when the node next starts.
func (s *Sandbox) Discard() {
	if err := s.Destroy(); err != nil {
		slog.Warn("could not remove a sandbox", "sandbox", s.id, "error", err)
	}
}
