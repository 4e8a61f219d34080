package fake

import (
	"context"
	"os"
	"path/filepath"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
)

const (
	guestKind  = "guest"
	memoryFile = "pages"
)

// isolation is a fake isolation driver. It fails the test if the node breaks the driver's
// contract by making two changing calls on a sandbox at once.
type isolation struct {
	isolationv1.IsolationServiceClient
	*service
}

func (d isolation) Prepare(ctx context.Context, req *isolationv1.PrepareRequest, _ ...grpc.CallOption) (*isolationv1.PrepareResponse, error) {
	d.setHeld(guestKind, req.GetStart().GetSandboxId(), true)
	return &isolationv1.PrepareResponse{}, d.enter(ctx, Prepare)
}

func (d isolation) Start(ctx context.Context, req *isolationv1.StartRequest, _ ...grpc.CallOption) (*isolationv1.StartResponse, error) {
	g := &Guest{m: d.Machine, id: req.GetSandboxId(), diskPath: req.GetDiskPath(), mark: 1, protocol: 1}
	if dir := req.GetCheckpointDir(); dir != "" {
		memory, err := os.ReadFile(filepath.Join(dir, memoryFile))
		if err != nil {
			return nil, err
		}
		g.memory = string(memory)
	}
	// A failed start leaves a guest behind for the node to destroy.
	d.update(func() { d.guests = append(d.guests, g) })
	d.setHeld(guestKind, g.id, true)
	if err := d.enter(ctx, Start); err != nil {
		return nil, err
	}
	return &isolationv1.StartResponse{Handle: &isolationv1.Handle{SandboxId: g.id}, DiskMark: 1}, nil
}

// change runs a changing call on a guest.
func (d isolation) change(ctx context.Context, op Op, id string, apply func(*Guest) error) (err error) {
	d.blockIfKilled()
	var g *Guest
	d.update(func() {
		if g = d.guestLocked(id); g == nil {
			g = &Guest{ended: true}
		}
		if g.changing != "" {
			d.t.Errorf("the node called the driver's %s during %s", op, g.changing)
		}
		g.changing = op
	})
	err = d.enter(ctx, op)
	d.update(func() {
		if g.changing = ""; err == nil && g.ended && op != Destroy {
			err = errEnded
		}
		if err == nil {
			err = apply(g)
		}
	})
	return err
}

var errEnded = status.Error(codes.FailedPrecondition, "the sandbox has ended")

func (d isolation) Pause(ctx context.Context, req *isolationv1.PauseRequest, _ ...grpc.CallOption) (*isolationv1.PauseResponse, error) {
	return &isolationv1.PauseResponse{}, d.change(ctx, Pause, req.GetHandle().GetSandboxId(), func(g *Guest) error {
		g.frozen = true
		return nil
	})
}

func (d isolation) Resume(ctx context.Context, req *isolationv1.ResumeRequest, _ ...grpc.CallOption) (*isolationv1.ResumeResponse, error) {
	return &isolationv1.ResumeResponse{}, d.change(ctx, Resume, req.GetHandle().GetSandboxId(), func(g *Guest) error {
		g.frozen = false
		g.checkOnlyOneRunsLocked()
		return nil
	})
}

func (d isolation) Checkpoint(ctx context.Context, req *isolationv1.CheckpointRequest, _ ...grpc.CallOption) (*isolationv1.CheckpointResponse, error) {
	return &isolationv1.CheckpointResponse{}, d.change(ctx, Checkpoint, req.GetHandle().GetSandboxId(), func(g *Guest) error {
		if !g.frozen {
			d.t.Error("the node checkpointed a sandbox that was not frozen")
		}
		return os.WriteFile(filepath.Join(req.GetCheckpointDir(), memoryFile), []byte(g.memory), 0o600)
	})
}

func (d isolation) Destroy(ctx context.Context, req *isolationv1.DestroyRequest, _ ...grpc.CallOption) (*isolationv1.DestroyResponse, error) {
	return &isolationv1.DestroyResponse{}, d.change(ctx, Destroy, req.GetSandboxId(), func(g *Guest) error {
		g.ended = true
		delete(d.held[guestKind], req.GetSandboxId())
		// Unmounting the disk writes out the host's cache.
		return g.flushHostCacheLocked()
	})
}

func (d isolation) FlushDisk(ctx context.Context, req *isolationv1.FlushDiskRequest, _ ...grpc.CallOption) (_ *isolationv1.FlushDiskResponse, err error) {
	if err := d.enter(ctx, FlushDisk); err != nil {
		return nil, err
	}
	response := &isolationv1.FlushDiskResponse{Ordered: req.GetKeepOrder()}
	d.update(func() {
		if g := d.guestLocked(req.GetHandle().GetSandboxId()); g.ended {
			err = errEnded
		} else {
			err, response.DiskMark = g.flushHostCacheLocked(), g.mark
		}
	})
	return response, err
}

func (d isolation) Inspect(_ context.Context, req *isolationv1.InspectRequest, _ ...grpc.CallOption) (*isolationv1.InspectResponse, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	switch g := d.guestLocked(req.GetHandle().GetSandboxId()); {
	case g.ended:
		return &isolationv1.InspectResponse{State: isolationv1.State_STATE_ENDED}, nil
	case g.frozen:
		return &isolationv1.InspectResponse{State: isolationv1.State_STATE_PAUSED}, nil
	default:
		return &isolationv1.InspectResponse{State: isolationv1.State_STATE_RUNNING}, nil
	}
}

func (d isolation) Wait(ctx context.Context, req *isolationv1.WaitRequest, _ ...grpc.CallOption) (*isolationv1.WaitResponse, error) {
	response := &isolationv1.WaitResponse{}
	err := d.await(ctx, func() bool {
		g := d.guestLocked(req.GetHandle().GetSandboxId())
		response.Detail, response.DiskMark = g.exitDetail, g.mark
		return g.ended
	})
	return response, err
}
