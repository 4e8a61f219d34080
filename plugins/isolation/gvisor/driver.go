package main

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"sync"

	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/isolation"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"

	"github.com/coppice/coppice/plugins/isolation/outlive"
)

type driver struct {
	isolationv1.UnimplementedIsolationServiceServer

	runsc     *runsc
	guests    *guestStore
	consoles  consoles
	controls  controls
	hostFiles hostFiles
	sandboxes string
	// prepared holds the container of each sandbox between its Prepare and its Start.
	prepared sync.Map
}

type settings struct {
	Runsc        string `json:"runsc"`
	Platform     string `json:"platform"`
	EmulateCPUID bool   `json:"emulate_cpuid"`
}

func (d *driver) Configure(_ context.Context, setup isolation.Setup) error {
	chosen := settings{Platform: "systrap"}
	if err := setup.Decode(&chosen); err != nil {
		return err
	}
	state, err := filepath.Abs(setup.StateDir)
	if err != nil {
		return err
	}
	if d.hostFiles, err = raiseHostFiles(); err != nil {
		return err
	}
	d.runsc = &runsc{settings: chosen, known: map[string]*installation{}}
	d.guests = &guestStore{dir: filepath.Join(state, "guests")}
	d.sandboxes = filepath.Join(state, "sandboxes")
	return errors.Join(os.MkdirAll(d.guests.dir, 0o700), os.MkdirAll(d.sandboxes, 0o700))
}

func (d *driver) Inspect(_ context.Context, req *isolationv1.InspectRequest) (*isolationv1.InspectResponse, error) {
	s, err := d.running(req.GetHandle())
	if errors.Is(err, outlive.ErrEnded) {
		return &isolationv1.InspectResponse{State: isolationv1.State_STATE_ENDED}, nil
	}
	if err != nil {
		return nil, err
	}
	paused, err := s.paused()
	if err != nil {
		return nil, err
	}
	if paused {
		return &isolationv1.InspectResponse{State: isolationv1.State_STATE_PAUSED}, nil
	}
	return &isolationv1.InspectResponse{State: isolationv1.State_STATE_RUNNING}, nil
}

func (d *driver) Wait(ctx context.Context, req *isolationv1.WaitRequest) (*isolationv1.WaitResponse, error) {
	s, sentry, err := d.adopt(req.GetHandle())
	if err != nil {
		return nil, err
	}
	// The node calls Wait on every running sandbox, so this is the place to watch descriptors.
	watching, stop := context.WithCancel(ctx)
	defer stop()
	go s.watchDescriptors(watching, descriptorTable{sentry})
	// An unmount writes to the disk, so keep it mounted until the last mark has been read.
	mount, _ := s.extraMount() // Without it, the mark stays unknown.
	defer mount.Close()
	if err := sentry.Wait(ctx); err != nil {
		return nil, err
	}
	ended := &isolationv1.WaitResponse{Detail: d.consoles.exitMessage(s)}
	if mount != nil {
		if mark, err := s.flushDisk(false); err == nil {
			ended.DiskMark = mark
		}
	}
	return ended, nil
}

func (d *driver) Pause(ctx context.Context, req *isolationv1.PauseRequest) (*isolationv1.PauseResponse, error) {
	return &isolationv1.PauseResponse{}, d.withLock(ctx, req.GetHandle(), func(s sandbox, _ lock) error {
		return d.controls.use(ctx, s, func(conn *control) error { return s.setPaused(conn, true) })
	})
}

func (d *driver) Resume(ctx context.Context, req *isolationv1.ResumeRequest) (*isolationv1.ResumeResponse, error) {
	return &isolationv1.ResumeResponse{}, d.withLock(ctx, req.GetHandle(), func(s sandbox, _ lock) error {
		return d.controls.use(ctx, s, func(conn *control) error { return s.setPaused(conn, false) })
	})
}

func (d *driver) Checkpoint(ctx context.Context, req *isolationv1.CheckpointRequest) (*isolationv1.CheckpointResponse, error) {
	return &isolationv1.CheckpointResponse{}, d.withLock(ctx, req.GetHandle(), func(s sandbox, held lock) error {
		return d.checkpoint(ctx, s, held, req.GetCheckpointDir())
	})
}

func (d *driver) FlushDisk(_ context.Context, req *isolationv1.FlushDiskRequest) (*isolationv1.FlushDiskResponse, error) {
	s, err := d.running(req.GetHandle())
	if err != nil {
		return nil, err
	}
	mark, err := s.flushDisk(req.GetKeepOrder())
	return &isolationv1.FlushDiskResponse{DiskMark: mark, Ordered: req.GetKeepOrder()}, err
}

func (d *driver) Destroy(ctx context.Context, req *isolationv1.DestroyRequest) (*isolationv1.DestroyResponse, error) {
	s, err := d.sandbox(req.GetSandboxId())
	if err != nil {
		return nil, err
	}
	// Kill first, which ends whatever a holder of the lock is waiting for.
	if err := s.kill(ctx); err != nil {
		return nil, err
	}
	held, err := s.lock(ctx)
	if err == nil {
		defer held.release()
	} else if !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	if err := s.stop(ctx); err != nil {
		return nil, err
	}
	d.prepared.Delete(s.id)
	d.consoles.close(s)
	d.controls.close(s)
	return &isolationv1.DestroyResponse{}, os.RemoveAll(s.dir)
}

// withLock runs a step on a live sandbox, under its lock.
func (d *driver) withLock(ctx context.Context, handle *isolationv1.Handle, step func(sandbox, lock) error) error {
	s, err := d.running(handle)
	if err != nil {
		return err
	}
	held, err := s.lock(ctx)
	if err == nil {
		defer held.release()
		err = step(s, held)
	}
	if err == nil {
		return nil
	}
	if ctx.Err() != nil {
		return status.FromContextError(ctx.Err()).Err()
	}
	if _, ended := d.running(handle); ended != nil {
		return ended
	}
	return err
}
