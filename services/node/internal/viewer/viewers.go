// Package viewer runs the temporary sandboxes in which the files of snapshots are read, so that
// the host never walks a directory tree that a guest wrote.
package viewer

import (
	"context"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	"github.com/coppice/coppice/services/node/internal/sandbox"
)

const (
	maxViewers = 16
	// maxHeld is how many one organisation may hold, which leaves room for others.
	maxHeld = maxViewers / 2
	// idleTimeout is how long an unused viewer is kept for the next call.
	idleTimeout = 30 * time.Second
	// queueTimeout is how long a call waits for a free slot.
	queueTimeout = time.Minute
)

// Sandbox is what a viewer runs in.
type Sandbox interface {
	State() nodev1.SandboxState
	Relay(ctx context.Context, call sandbox.GuestCall) error
	Discard()
}

// Boot starts a sandbox on a copy of the disk of one of a request's snapshots.
type Boot func(ctx context.Context, snapshot *nodev1.SnapshotRef, req *nodev1.HoldViewersRequest) (Sandbox, error)

// Viewers manages a node's viewers.
type Viewers struct {
	boot Boot
	// slots has a token for each sandbox, from before its boot to after its end.
	slots chan struct{}

	mu sync.Mutex
	// all is ordered by last release, oldest first.
	all []*viewer
	// released is closed when a viewer is next released.
	released chan struct{}
}

type viewer struct {
	organisation, snapshotID string

	holders int
	idle    *time.Timer
	stop    context.CancelFunc

	// booted is closed once sandbox or err is set.
	booted  chan struct{}
	sandbox Sandbox
	err     error
	// stopped is closed once the sandbox has been destroyed.
	stopped chan struct{}
}

// New returns an empty set of viewers.
func New(boot Boot) *Viewers {
	return &Viewers{boot: boot, slots: make(chan struct{}, maxViewers), released: make(chan struct{})}
}

// Hold returns once each of the request's snapshots has a viewer, and keeps the viewers until
// ctx ends. The snapshots must belong to one organisation. All the viewers are claimed in one
// step, so that calls which need two cannot deadlock.
func (vs *Viewers) Hold(ctx context.Context, req *nodev1.HoldViewersRequest) error {
	timeout := time.After(queueTimeout)
	held, released := vs.tryHold(req)
	for ; held == nil; held, released = vs.tryHold(req) {
		select {
		case <-released:
		case <-timeout:
			return status.Errorf(codes.ResourceExhausted,
				"a node reads at most %d snapshots at once, and %d for one organisation: try again when other diffs and copies have ended", maxViewers, maxHeld)
		case <-ctx.Done():
			return status.FromContextError(ctx.Err()).Err()
		}
	}
	context.AfterFunc(ctx, func() { vs.release(held) })
	for _, v := range held {
		select {
		case <-v.booted:
			if v.err != nil {
				return v.err
			}
		case <-ctx.Done():
			return status.FromContextError(ctx.Err()).Err()
		}
	}
	return nil
}

// Find returns the sandbox of a viewer that is held.
func (vs *Viewers) Find(organisation, snapshotID string) (Sandbox, error) {
	vs.mu.Lock()
	defer vs.mu.Unlock()
	if v := vs.find(organisation, snapshotID); v != nil && v.holders > 0 && v.bootFinished() && v.err == nil {
		return v.sandbox, nil
	}
	return nil, status.Errorf(codes.Unavailable, "the node holds no viewer of snapshot %s", snapshotID)
}

// StopAll stops an organisation's viewers, held or not, and waits until they are destroyed.
func (vs *Viewers) StopAll(ctx context.Context, organisation string) error {
	vs.mu.Lock()
	stopping := slices.DeleteFunc(slices.Clone(vs.all), func(v *viewer) bool { return v.organisation != organisation })
	for _, v := range stopping {
		vs.drop(v)
	}
	vs.mu.Unlock()
	for _, v := range stopping {
		select {
		case <-v.stopped:
		case <-ctx.Done():
			return status.FromContextError(ctx.Err()).Err()
		}
	}
	return nil
}

func (vs *Viewers) find(organisation, snapshotID string) *viewer {
	if i := slices.IndexFunc(vs.all, func(v *viewer) bool { return v.organisation == organisation && v.snapshotID == snapshotID }); i >= 0 {
		return vs.all[i]
	}
	return nil
}

// tryHold holds a viewer of each snapshot, or none if there is no room.
func (vs *Viewers) tryHold(req *nodev1.HoldViewersRequest) (held []*viewer, released <-chan struct{}) {
	vs.mu.Lock()
	defer vs.mu.Unlock()
	for _, v := range slices.Clone(vs.all) {
		if v.broken() {
			vs.drop(v)
		}
	}
	if !vs.hasRoomFor(req.GetSnapshots()) {
		return nil, vs.released
	}
	for _, snapshot := range req.GetSnapshots() {
		v := vs.find(snapshot.GetOrganisation(), snapshot.GetSnapshotId())
		if v == nil {
			v = vs.start(snapshot, req)
		}
		v.holders, v.idle = v.holders+1, nil
		held = append(held, v)
	}
	for len(vs.all) > maxViewers {
		vs.drop(vs.all[slices.IndexFunc(vs.all, func(v *viewer) bool { return v.holders == 0 })])
	}
	return held, nil
}

func (vs *Viewers) hasRoomFor(snapshots []*nodev1.SnapshotRef) bool {
	organisation := snapshots[0].GetOrganisation()
	var total, own int
	for _, v := range vs.all {
		if v.holders > 0 {
			total++
			if v.organisation == organisation {
				own++
			}
		}
	}
	for _, snapshot := range snapshots {
		if v := vs.find(organisation, snapshot.GetSnapshotId()); v == nil || v.holders == 0 {
			total, own = total+1, own+1
		}
	}
	return total <= maxViewers && own <= maxHeld
}

// start adds a viewer, whose sandbox lives until it is dropped.
func (vs *Viewers) start(snapshot *nodev1.SnapshotRef, req *nodev1.HoldViewersRequest) *viewer {
	life, stop := context.WithCancel(context.Background())
	v := &viewer{organisation: snapshot.GetOrganisation(), snapshotID: snapshot.GetSnapshotId(), stop: stop, booted: make(chan struct{}), stopped: make(chan struct{})}
	vs.all = append(vs.all, v)
	go func() {
		defer close(v.stopped)
		vs.slots <- struct{}{}
		defer func() { <-vs.slots }()
		v.sandbox, v.err = vs.boot(life, snapshot, req)
		close(v.booted)
		if v.err == nil {
			<-life.Done()
			v.sandbox.Discard()
		}
	}()
	return v
}

func (vs *Viewers) release(held []*viewer) {
	vs.mu.Lock()
	defer vs.mu.Unlock()
	for _, v := range held {
		v.holders--
		if i := slices.Index(vs.all, v); i >= 0 && v.holders == 0 {
			vs.all = append(slices.Delete(vs.all, i, i+1), v)
			vs.dropWhenIdle(v)
		}
	}
	close(vs.released)
	vs.released = make(chan struct{})
}

func (vs *Viewers) dropWhenIdle(v *viewer) {
	var idle *time.Timer
	idle = time.AfterFunc(idleTimeout, func() {
		vs.mu.Lock()
		defer vs.mu.Unlock()
		if v.idle == idle { // Otherwise the viewer has been held again since.
			vs.drop(v)
		}
	})
	v.idle = idle
}

func (vs *Viewers) drop(v *viewer) {
	vs.all = slices.DeleteFunc(vs.all, func(other *viewer) bool { return other == v })
	v.stop()
}

func (v *viewer) bootFinished() bool {
	select {
	case <-v.booted:
		return true
	default:
		return false
	}
}

func (v *viewer) broken() bool {
	return v.bootFinished() && (v.err != nil || v.sandbox.State() != nodev1.SandboxState_SANDBOX_STATE_RUNNING)
}
