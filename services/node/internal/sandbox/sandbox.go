package sandbox

import (
	"context"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/record"
	"github.com/coppice/coppice/internal/telemetry"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/node/internal/volume"
)

const (
	running = nodev1.SandboxState_SANDBOX_STATE_RUNNING
	paused  = nodev1.SandboxState_SANDBOX_STATE_PAUSED
	ended   = nodev1.SandboxState_SANDBOX_STATE_ENDED
)

// Sandbox is one run of a guest. Its methods may be called concurrently.
//
// Its locks are taken in the order of their fields: checkMu, opMu, freezeMu, egressMu, mu.
type Sandbox struct {
	host    *Host
	id      string
	channel GuestChannel
	// lifetime is cancelled when the sandbox ends, which interrupts the operation in progress.
	lifetime    context.Context
	endLifetime context.CancelCauseFunc
	// releaseRuntime allows the sandbox's runtime build to be removed.
	releaseRuntime func()
	// start is the request to the driver, as far as it is known.
	start *isolationv1.StartRequest
	// grownDiskBytes, if not zero, is the size to which the guest must grow its filesystem.
	grownDiskBytes uint64
	// warm is what was done ahead of Bind.
	warm preparation

	// fenced keeps the sandbox frozen and disconnected, whatever its recorded state.
	fenced atomic.Bool
	// leaseEnd is the uptime until which the sandbox may run in a fleet.
	leaseEnd     atomic.Int64
	leaseRenewed chan struct{}

	// checkMu serialises CheckActivity.
	checkMu   sync.Mutex
	lastCheck time.Time

	// opMu serialises the operations: bind, pause, resume, capture and end.
	opMu sync.Mutex
	disk diskVersion

	// freezeMu is held while the guest is frozen or thawed, and throughout the pause of a
	// full snapshot. ForcePause and fencing need only this lock, so they can freeze a
	// guest while an operation waits for it to flush.
	freezeMu sync.Mutex

	// egressMu is held while the gateway is attached, detached or given new rules.
	egressMu   sync.Mutex
	listeners  Listeners
	attachment Attachment

	// mu guards the fields below. The record's size, handle and runtime do not change after
	// the launch, and may be read without it.
	mu     sync.Mutex
	record *recordv1.Sandbox
	// whileRunning is cancelled when the sandbox stops running, which ends calls to its guest.
	whileRunning context.Context
	stopRunning  context.CancelFunc
	activity     activity
	// destroyed is set before the sandbox's files are removed.
	destroyed         bool
	finalReadingTaken bool
	// pauseTime is when a scheduler last asked for a pause.
	pauseTime time.Time
	// lastSnapshot and lastFullSnapshot are what Changes compares the sandbox with.
	lastSnapshot, lastFullSnapshot snapshotMark
}

func (h *Host) newSandbox(id string, r *recordv1.Sandbox) *Sandbox {
	s := &Sandbox{host: h, id: id, record: r, releaseRuntime: func() {}, leaseRenewed: make(chan struct{}, 1)}
	if r.GetSandbox() == nil {
		r.Sandbox = &nodev1.Sandbox{State: running}
	}
	s.lifetime, s.endLifetime = context.WithCancelCause(context.Background())
	s.whileRunning, s.stopRunning = context.WithCancel(s.lifetime)
	if r.GetSandbox().GetState() != running {
		s.stopRunning()
	}
	s.activity.cpu.read = func() (time.Duration, error) { return h.Cgroups.CPUTime(id) }
	s.activity.resetIdle()
	return s
}

// Ref names the sandbox's session and generation. It is nil until Bind.
func (s *Sandbox) Ref() *nodev1.SandboxRef {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.record.GetSandbox().GetRef()
}

// State is the sandbox's recorded state. Fencing does not change it.
func (s *Sandbox) State() nodev1.SandboxState {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.record.GetSandbox().GetState()
}

// Status describes the sandbox as it is reported to the scheduler, with its current activity.
func (s *Sandbox) Status() *nodev1.Sandbox {
	s.mu.Lock()
	defer s.mu.Unlock()
	current := proto.CloneOf(s.record.GetSandbox())
	if current.GetState() == running {
		current.Activity, current.PendingWork = s.activity.describe(current.GetSchedule()), s.activity.describePending()
	} else if current.GetState() == paused {
		current.Activity = &coppicev1.Activity{FullInterval: s.activity.fullInterval(current.GetSchedule())}
	}
	return current
}

// Describe returns Status, plus what a scheduler needs to rebuild a lost session record.
func (s *Sandbox) Describe() *nodev1.GetSandboxResponse {
	description := &nodev1.GetSandboxResponse{Sandbox: s.Status(), Size: s.Size()}
	s.mu.Lock()
	defer s.mu.Unlock()
	description.Template, description.Session = s.record.GetTemplate(), s.record.GetSession()
	return description
}

// Size is the CPU, memory and disk allocated to the guest.
func (s *Sandbox) Size() *coppicev1.Size { return s.record.GetSize() }

// RuntimeDigest names the runtime build that runs the sandbox. It is empty if the driver has none.
func (s *Sandbox) RuntimeDigest() string { return s.record.GetRuntimeDigest() }

// DiskUsage returns how much of its sparse disk the guest has filled, and when it last wrote.
func (s *Sandbox) DiskUsage() (bytes uint64, modified time.Time) {
	return s.image().DiskUsage()
}

// DirtyBytes is how much the guest has written that is still only in the host's page cache.
func (s *Sandbox) DirtyBytes() uint64 { return s.host.Cgroups.DirtyBytes(s.id) }

func (s *Sandbox) image() volume.Image { return s.host.Volume.Sandbox(s.id) }

// operationContext lasts as long as the sandbox, even if the caller disconnects, and
// carries the caller's trace.
func (s *Sandbox) operationContext(caller context.Context) context.Context {
	return telemetry.WithSpanOf(s.lifetime, caller)
}

// explain replaces an error with its likely cause: the sandbox's end or a full disk.
func (s *Sandbox) explain(err error) error {
	if err != nil && s.lifetime.Err() != nil {
		return context.Cause(s.lifetime)
	}
	return s.host.Volume.ExplainFullDisk(err)
}

// warnOnError logs a failure that does not fail the current operation.
func (s *Sandbox) warnOnError(action string, err error) {
	if err != nil {
		slog.Warn("could not "+action, "sandbox", s.id, "error", err)
	}
}

func (s *Sandbox) setState(state nodev1.SandboxState, step uint64, reason string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.setStateLocked(state, step, reason)
}

// setStateLocked needs freezeMu as well as mu.
func (s *Sandbox) setStateLocked(state nodev1.SandboxState, step uint64, reason string) error {
	s.record.Sandbox.State, s.record.Sandbox.Reason, s.record.Step = state, reason, step
	if state != running {
		s.stopRunning()
	} else {
		s.lastFullSnapshot.stillPaused, s.record.Sandbox.Saved, s.record.Sandbox.SavedByTickId = false, false, ""
		s.acceptCallsLocked()
	}
	return s.saveLocked()
}

// acceptCallsLocked lets calls reach the guest again, unless the sandbox is fenced.
func (s *Sandbox) acceptCallsLocked() {
	if s.whileRunning.Err() != nil && !s.fenced.Load() {
		s.whileRunning, s.stopRunning = context.WithCancel(s.lifetime)
		s.activity.resetIdle()
	}
}

// saveLocked writes the record of a bound sandbox. It does not sync the file: the record
// only has to survive a restart of the service, because a power cut ends the sandbox too.
func (s *Sandbox) saveLocked() error {
	if s.destroyed {
		return errDestroyed
	}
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
