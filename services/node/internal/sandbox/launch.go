package sandbox

import (
	"context"
	"os"
	"path/filepath"

	"github.com/docker/go-units"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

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
	if spec.Runtime == "" {
		spec.Runtime, spec.Compatibility = h.Runtimes.Installed, h.Driver.Host.Key
	}
	release, err := h.Runtimes.Acquire(spec.Runtime, spec.From)
	if err != nil {
		return nil, h.Volume.ExplainFullDisk(err)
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
		return nil, h.Volume.ExplainFullDisk(rpc.Wrap(err, "start a sandbox"))
	}
	return s, nil
}

func (s *Sandbox) launch(ctx context.Context, spec Spec) error {
	h := s.host
	if err := s.listenForGuest(); err != nil {
		return err
	}
	request := &isolationv1.StartRequest{
		SandboxId:   s.id,
		DiskPath:    s.image().Disk(),
		Resources:   &isolationv1.Resources{Cpus: spec.Size.GetCpus(), MemoryBytes: spec.Size.GetMemoryBytes()},
		GuestPath:   h.Config.GuestPath,
		ChannelPath: h.channelPath(s.id),
		RuntimeDir:  h.Runtimes.Programs(spec.Runtime),
	}

	var steps errgroup.Group
	step := func(name string, do func() error) { steps.Go(func() error { return telemetry.Step(ctx, name, do) }) }
	step("disk", func() (err error) {
		if spec.AwaitDisk != nil {
			if err := spec.AwaitDisk(ctx); err != nil {
				return err
			}
		}
		request.DiskGrown, err = s.createDisk(ctx, spec.From)
		return err
	})
	step("network", func() (err error) {
		request.Network, err = h.Network.Create(s.id)
		return err
	})
	step("control group", func() (err error) {
		request.CgroupDirs, err = h.Cgroups.Create(s.id, h.limits(spec.Size))
		return err
	})
	if err := steps.Wait(); err != nil {
		return err
	}

	steps.Go(s.openListeners)
	steps.Go(func() error {
		if spec.WithMemory {
			if err := h.prepareRestore(ctx, request, spec.AwaitMemory); err != nil {
				return err
			}
			request.CheckpointDir = spec.From.Memory()
		}
		started, err := h.Driver.Start(ctx, request)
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

// prepareRestore has the driver get ready for a checkpoint that is still being written, and waits for it.
func (h *Host) prepareRestore(ctx context.Context, request *isolationv1.StartRequest, awaitMemory func(context.Context) error) error {
	if awaitMemory == nil {
		return nil
	}
	if _, err := h.Driver.Prepare(ctx, &isolationv1.PrepareRequest{Start: request}); err != nil && status.Code(err) != codes.Unimplemented {
		return err
	}
	return awaitMemory(ctx)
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
