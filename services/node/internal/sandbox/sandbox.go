package sandbox

import (
	"context"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/record"
	"github.com/coppice/coppice/internal/telemetry"
	"github.com/coppice/coppice/internal/wire"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/node/internal/channel"
)

const (
	running = nodev1.SandboxState_SANDBOX_STATE_RUNNING
	paused  = nodev1.SandboxState_SANDBOX_STATE_PAUSED
	ended   = nodev1.SandboxState_SANDBOX_STATE_ENDED
)

// Sandbox is one run of a guest. Its methods may be called concurrently.
type Sandbox struct {
	host    *Host
	id      string
	channel *channel.Channel
	// life ends when the sandbox does, and cuts short what is being done to it.
	life    context.Context
	endLife context.CancelCauseFunc
	// releaseRuntime lets its build go, once nothing of it runs.
	releaseRuntime func()

	// busy is held while the sandbox is being changed.
	busy sync.Mutex
	// steering is held, after busy, while its state changes or a snapshot has it
	// frozen. Hold needs no more, and so can stop a writer whose flush never ends.
	steering sync.Mutex
	// fenced keeps it frozen and cut off, whatever its state.
	fenced atomic.Bool
	// leaseEnd is the uptime until which it may run in a fleet. renewed signals a change.
	leaseEnd atomic.Int64
	renewed  chan struct{}

	// checking is held, before busy, while its activity is checked, and guards checked.
	checking sync.Mutex
	checked  time.Time

	changes changes
	// grownDisk is the size that the guest has yet to grow its filesystem to, if any.
	grownDisk uint64

	// attaching guards the sandbox's sockets and their connection to the gateway,
	// and is held while its rules change.
	attaching  sync.Mutex
	sockets    *wire.Sockets
	attachment net.Conn

	mu     sync.Mutex
	record *recordv1.Sandbox
	// calls ends when the sandbox stops running, and with it the calls to its guest.
	calls    context.Context
	endCalls context.CancelFunc
	activity activity
	// meterStopped says that its last reading has been taken.
	meterStopped bool
	// last and lastFull are the snapshots that a tick would add to.
	last, lastFull saved
}

var errDestroyed = status.Error(codes.Aborted, "the sandbox was destroyed")

func (h *Host) newSandbox(id string, r *recordv1.Sandbox) *Sandbox {
	s := &Sandbox{host: h, id: id, record: r, releaseRuntime: func() {}, renewed: make(chan struct{}, 1)}
	if r.GetSandbox() == nil {
		r.Sandbox = &nodev1.Sandbox{State: running}
	}
	s.life, s.endLife = context.WithCancelCause(context.Background())
	s.calls, s.endCalls = context.WithCancel(s.life)
	if r.GetSandbox().GetState() != running {
		s.endCalls()
	}
	s.activity.cpu.read = func() (time.Duration, error) { return h.Cgroups.Group(id).CPUTime() }
	s.activity.stir()
	return s
}

// Status says whose the sandbox is, what state it is in, and what it is doing.
func (s *Sandbox) Status() *nodev1.Sandbox {
	s.mu.Lock()
	defer s.mu.Unlock()
	found := proto.CloneOf(s.record.GetSandbox())
	if found.GetState() == running {
		found.Activity, found.PendingWork = s.activity.describe(found.GetSchedule()), s.activity.describePending()
	} else if found.GetState() == paused {
		found.Activity = &coppicev1.Activity{FullInterval: s.activity.fullInterval(found.GetSchedule())}
	}
	return found
}

// Size is what the guest was promised.
func (s *Sandbox) Size() *coppicev1.Size { return s.record.GetSize() }

// RuntimeDigest names the build that runs it, if that is kept.
func (s *Sandbox) RuntimeDigest() string { return s.record.GetRuntimeDigest() }

// Describe is Status, with what a session can be rebuilt from if its record is lost.
func (s *Sandbox) Describe() *nodev1.GetSandboxResponse {
	found := &nodev1.GetSandboxResponse{Sandbox: s.Status(), Size: s.Size()}
	s.mu.Lock()
	defer s.mu.Unlock()
	found.Template, found.Session = s.record.GetTemplate(), s.record.GetSession()
	return found
}

// MemoryBytes is the memory that the guest was promised.
func (s *Sandbox) MemoryBytes() uint64 { return s.record.GetSize().GetMemoryBytes() }

// DiskUsage is how much of its sparse disk the guest has filled, and when it last wrote.
func (s *Sandbox) DiskUsage() (bytes uint64, written time.Time) {
	const blockSize = 512
	var stat syscall.Stat_t
	_ = syscall.Stat(s.files().Disk(), &stat)
	return uint64(stat.Blocks) * blockSize, time.Unix(stat.Mtim.Unix())
}

// UnwrittenBytes is how much of the guest's writes the host has yet to put on its disk.
func (s *Sandbox) UnwrittenBytes() uint64 { return s.host.Cgroups.Group(s.id).DirtyBytes() }

// lifeFor is the sandbox's life, in the trace of a caller who may go away.
func (s *Sandbox) lifeFor(caller context.Context) context.Context {
	return telemetry.Carry(s.life, caller)
}

// explain puts the sandbox's end, if it has ended, in place of what came of it.
func (s *Sandbox) explain(err error) error {
	if err != nil && s.life.Err() != nil {
		return context.Cause(s.life)
	}
	return s.host.Volume.Explain(err)
}

func (s *Sandbox) setState(state nodev1.SandboxState, step uint64, reason string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.setStateLocked(state, step, reason)
}

func (s *Sandbox) setStateLocked(state nodev1.SandboxState, step uint64, reason string) error {
	s.record.Sandbox.State, s.record.Sandbox.Reason, s.record.Step = state, reason, step
	if state != running {
		s.endCalls()
	} else {
		s.lastFull.pausedSince, s.record.Sandbox.Saved = false, false
		s.admitCalls()
	}
	return s.save()
}

func (s *Sandbox) admitCalls() {
	if s.calls.Err() != nil && !s.fenced.Load() {
		s.calls, s.endCalls = context.WithCancel(s.life)
		s.activity.stir()
	}
}

// save writes the record of a sandbox that is somebody's. It is not synced: it
// has only to outlast the node's process, as a power cut ends the sandbox too.
func (s *Sandbox) save() error {
	if s.record.GetSandbox().GetRef() == nil {
		return nil
	}
	data, err := record.Marshal(s.record)
	if err != nil {
		return err
	}
	path := s.host.Volume.SandboxRecord(s.id)
	if err := os.WriteFile(path+".new", data, 0o600); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}

// Destroy removes the sandbox and its disk.
func (s *Sandbox) Destroy() error {
	s.endLife(errDestroyed)
	s.busy.Lock()
	defer s.busy.Unlock()
	s.steering.Lock()
	defer s.steering.Unlock()
	s.stopMeter()
	s.disconnect()
	defer s.releaseRuntime()
	return s.host.remove(s.id)
}
