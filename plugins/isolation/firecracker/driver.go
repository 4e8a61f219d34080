package main

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"sync"

	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/isolation"
	"github.com/coppice/coppice/plugins/isolation/firecracker/vmm"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"

	"github.com/coppice/coppice/plugins/isolation/outlive"
)

type driver struct {
	isolationv1.UnimplementedIsolationServiceServer

	settings settings
	stateDir string
	build    cachedDigest
	consoles consoles
	probing  sync.Mutex
}

func (d *driver) Configure(_ context.Context, setup isolation.Setup) (err error) {
	if d.settings, err = readSettings(setup); err != nil {
		return err
	}
	d.stateDir, err = filepath.Abs(setup.StateDir)
	return err
}

func (d *driver) Inspect(ctx context.Context, req *isolationv1.InspectRequest) (*isolationv1.InspectResponse, error) {
	_, firecracker, err := d.adopt(req.GetHandle())
	if err != nil {
		return nil, err
	}
	state, err := clientOf(firecracker).State(ctx)
	switch err = translateError(ctx, firecracker, err); {
	case errors.Is(err, outlive.ErrEnded):
		return &isolationv1.InspectResponse{State: isolationv1.State_STATE_ENDED}, nil
	case err != nil:
		return nil, err
	case state == vmm.Paused:
		return &isolationv1.InspectResponse{State: isolationv1.State_STATE_PAUSED}, nil
	default:
		return &isolationv1.InspectResponse{State: isolationv1.State_STATE_RUNNING}, nil
	}
}

func (d *driver) Wait(ctx context.Context, req *isolationv1.WaitRequest) (*isolationv1.WaitResponse, error) {
	s, firecracker, err := d.adopt(req.GetHandle())
	if err != nil {
		return nil, err
	}
	if err := firecracker.Wait(ctx); err != nil {
		return nil, err
	}
	return &isolationv1.WaitResponse{Detail: d.consoles.exitMessage(s.id), DiskMark: diskMark(s.disk().Path)}, nil
}

func (d *driver) Pause(ctx context.Context, req *isolationv1.PauseRequest) (*isolationv1.PauseResponse, error) {
	return &isolationv1.PauseResponse{}, d.withLock(ctx, req.GetHandle(), func(_ sandbox, firecracker outlive.Process) error {
		return clientOf(firecracker).Pause(ctx)
	})
}

func (d *driver) Resume(ctx context.Context, req *isolationv1.ResumeRequest) (*isolationv1.ResumeResponse, error) {
	return &isolationv1.ResumeResponse{}, d.withLock(ctx, req.GetHandle(), func(_ sandbox, firecracker outlive.Process) error {
		return clientOf(firecracker).Run(ctx)
	})
}

func (d *driver) Checkpoint(ctx context.Context, req *isolationv1.CheckpointRequest) (*isolationv1.CheckpointResponse, error) {
	return &isolationv1.CheckpointResponse{}, d.withLock(ctx, req.GetHandle(), func(s sandbox, firecracker outlive.Process) error {
		// Only the first checkpoint after a restore has a base.
		if _, err := os.Stat(s.path(baseFile)); err == nil {
			if err := s.recordWorkingSet(firecracker.PID); err != nil {
				slog.Warn("could not list the pages that the next restore should read ahead", "sandbox", s.id, "error", err)
			}
		}
		return s.checkpoint(ctx, clientOf(firecracker), req.GetCheckpointDir())
	})
}

// FlushDisk has nothing to flush: Firecracker writes to the image before it acknowledges a guest's
// write, and syncs the image at every barrier.
func (d *driver) FlushDisk(_ context.Context, req *isolationv1.FlushDiskRequest) (*isolationv1.FlushDiskResponse, error) {
	s, firecracker, err := d.adopt(req.GetHandle())
	if err != nil {
		return nil, err
	}
	return &isolationv1.FlushDiskResponse{DiskMark: diskMark(s.disk().Path), Ordered: true}, firecracker.Check()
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
	lock, err := s.lock(ctx)
	if err == nil {
		defer lock.Close()
	} else if !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	if err := s.kill(ctx); err != nil {
		return nil, err
	}
	d.consoles.close(s.id)
	return &isolationv1.DestroyResponse{}, os.RemoveAll(s.dir)
}

// withLock runs a step on a live sandbox, under its lock.
func (d *driver) withLock(ctx context.Context, handle *isolationv1.Handle, step func(sandbox, outlive.Process) error) error {
	s, firecracker, err := d.adopt(handle)
	if err != nil {
		return err
	}
	lock, err := s.lock(ctx)
	if err == nil {
		defer lock.Close()
		err = step(s, firecracker)
	}
	return translateError(ctx, firecracker, err)
}

// translateError replaces err with its cause, if the call was cancelled or the sandbox has ended.
func translateError(ctx context.Context, firecracker outlive.Process, err error) error {
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return status.FromContextError(ctx.Err()).Err()
	case errors.Is(err, outlive.ErrEnded) || errors.Is(firecracker.Check(), outlive.ErrEnded):
		return outlive.ErrEnded
	default:
		return err
	}
}
