package sandbox

import (
	"context"
	"os"
	"path/filepath"

	"github.com/docker/go-units"
	"golang.org/x/sync/errgroup"

	"github.com/coppice/coppice/internal/cgroup"
	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/internal/telemetry"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/node/internal/volume"
)

// Spec describes a sandbox to launch.
type Spec struct {
	Size           *coppicev1.Size
	TemplateDigest string
	// From supplies the disk, and also the memory if WithMemory is set.
	From       volume.Image
	WithMemory bool
	// GuestKernel is true if a guest's kernel has written the disk.
	GuestKernel bool
	// DiskID is the disk's id, if From is a snapshot.
	DiskID string
	// Runtime and Compatibility describe the build that saved the memory. If Runtime is
	// empty, the sandbox runs on the installed build.
	Runtime       string
	Compatibility map[string]string
	// AwaitDisk and AwaitMemory, if set, wait until that part of From has been written. The launch
	// does all that it can before it calls each.
	AwaitDisk, AwaitMemory func(context.Context) error
}

// Launch starts a sandbox that belongs to no session yet, and waits for its guest daemon.
func (h *Host) Launch(ctx context.Context, spec Spec) (*Sandbox, error) {
	return h.LaunchIn(ctx, nil, spec)
}

// CanPrepare reports whether a launch can use a sandbox from Prepare.
func (h *Host) CanPrepare(spec Spec) bool {
	return h.Driver.GetPrepares() && spec.WithMemory && (spec.Runtime == "" || spec.Runtime == h.Runtimes.Installed)
}

// Prepare makes an empty sandbox, which has no disk and no guest yet. It is good only for
// LaunchIn and Discard.
func (h *Host) Prepare(ctx context.Context, size *coppicev1.Size) (*Sandbox, error) {
	s := h.newSandbox(ids.Sandbox.New(), &recordv1.Sandbox{Size: size, RuntimeDigest: h.Runtimes.Installed})
	if err := s.assemble(ctx, true); err != nil {
		s.Discard()
		return nil, err
	}
	return s, nil
}

// LaunchIn is Launch in an empty sandbox with the same processors and memory, which it takes over.
// If s is nil, it makes one.
func (h *Host) LaunchIn(ctx context.Context, s *Sandbox, spec Spec) (_ *Sandbox, err error) {
	if spec.Runtime == "" {
		spec.Runtime, spec.Compatibility = h.Runtimes.Installed, h.Driver.Host.Key
	}
	if s == nil {
		s = h.newSandbox(ids.Sandbox.New(), &recordv1.Sandbox{})
	}
	r := s.record
	r.Driver, r.Size, r.TemplateDigest, r.BootId = h.Driver.Name, spec.Size, spec.TemplateDigest, bootID()
	r.GuestKernel, r.RuntimeDigest, r.Compatibility = spec.GuestKernel || h.Driver.GetGuestKernel(), spec.Runtime, spec.Compatibility
	release, err := h.Runtimes.Acquire(spec.Runtime, spec.From)
	if err == nil {
		s.releaseRuntime = release
		if err = s.launch(ctx, spec); err != nil {
			err = rpc.Wrap(err, "start a sandbox")
		}
	}
	if err != nil {
		s.Discard()
		return nil, h.Volume.ExplainFullDisk(err)
	}
	return s, nil
}

func (s *Sandbox) launch(ctx context.Context, spec Spec) error {
	var steps errgroup.Group
	if s.start == nil {
		// A separate Prepare costs more, so it pays only while there is something to wait for.
		steps.Go(func() error { return s.assemble(ctx, spec.AwaitMemory != nil && s.host.CanPrepare(spec)) })
	}
	var grown bool
	steps.Go(func() error {
		if err := await(ctx, spec.AwaitDisk); err != nil {
			return err
		}
		return telemetry.Step(ctx, "disk", func() (err error) {
			grown, err = s.createDisk(ctx, spec.From)
			return err
		})
	})
	if err := steps.Wait(); err != nil {
		return err
	}

	steps.Go(s.openListeners)
	steps.Go(func() error {
		if err := await(ctx, spec.AwaitMemory); err != nil {
			return err
		}
		if s.start.DiskGrown = grown; spec.WithMemory {
			s.start.CheckpointDir = spec.From.Memory()
		}
		started, err := s.host.Driver.Start(ctx, s.start)
		s.record.Handle, s.disk = started.GetHandle(), initialDiskVersion(spec, started.GetDiskMark())
		s.markSnapshot(snapshotMark{image: spec.From, diskID: s.disk.id}, true)
		return err
	})
	if err := steps.Wait(); err != nil {
		return err
	}
	go s.watchForCrash()
	return telemetry.Step(ctx, "guest connects", func() error { return s.setClock(ctx) })
}

func await(ctx context.Context, written func(context.Context) error) error {
	if written == nil {
		return nil
	}
	return written(ctx)
}

// assemble gives the sandbox its channel, network slot and control group. With prepare, the driver
// then gets ready for a restore.
func (s *Sandbox) assemble(ctx context.Context, prepare bool) error {
	h := s.host
	if err := s.listenForGuest(); err != nil {
		return err
	}
	s.start = &isolationv1.StartRequest{
		SandboxId:   s.id,
		DiskPath:    s.image().Disk(),
		Resources:   &isolationv1.Resources{Cpus: s.Size().GetCpus(), MemoryBytes: s.Size().GetMemoryBytes()},
		GuestPath:   h.Config.GuestPath,
		ChannelPath: h.channelPath(s.id),
		RuntimeDir:  h.Runtimes.Programs(s.RuntimeDigest()),
	}
	var steps errgroup.Group
	step := func(name string, do func() error) { steps.Go(func() error { return telemetry.Step(ctx, name, do) }) }
	step("network", func() (err error) {
		s.start.Network, err = h.Network.Create(s.id)
		return err
	})
	step("control group", func() (err error) {
		s.start.CgroupDirs, err = h.Cgroups.Create(s.id, h.limits(s.Size()))
		return err
	})
	if err := steps.Wait(); err != nil || !prepare {
		return err
	}
	_, err := h.Driver.Prepare(ctx, &isolationv1.PrepareRequest{Start: s.start})
	return err
}

// createDisk clones a disk, and reports whether it had to grow to the sandbox's size.
func (s *Sandbox) createDisk(ctx context.Context, from volume.Image) (grown bool, err error) {
	if err := s.host.Volume.CreateSandbox(s.id, from); err != nil {
		return false, err
	}
	size := s.Size().GetDiskBytes()
	if grown, err = s.image().Enlarge(size); !grown || err != nil {
		return false, err
	}
	if s.record.GetGuestKernel() {
		// The host must not parse a filesystem that a guest's kernel wrote, so the guest grows it.
		s.grownDiskBytes = size
		return true, nil
	}
	return true, s.image().Resize(ctx, size)
}

// limits leaves headroom above the guest's own limits, so that the guest daemon kills a
// command that uses too much before the host's kernel kills the whole sandbox.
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

func (s *Sandbox) listenForGuest() error {
	path := s.host.channelPath(s.id)
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	channel, err := s.host.ListenForGuest(path)
	if err == nil {
		s.channel = channel
	}
	return err
}
