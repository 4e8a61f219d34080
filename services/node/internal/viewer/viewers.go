// Package viewer keeps the sandboxes in which snapshots' files are read, so that
// the host never walks a tree that a guest wrote.
package viewer

import (
	"context"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
)

const (
	maxViewers = 16
	// maxHeld is how many one organisation may hold, which leaves room for others.
	maxHeld = maxViewers / 2
	// idleTime is how long a viewer that nobody holds waits for the next call.
	idleTime = 30 * time.Second
	// queueTime is how long a call waits for room.
	queueTime = time.Minute
)

// Sandbox is what a viewer runs in.
type Sandbox interface {
	Status() *nodev1.Sandbox
	Relay(ctx context.Context, call func(context.Context, *grpc.ClientConn) error) error
	Discard()
}

// Boot starts a sandbox on a copy of the disk of one of a request's snapshots.
type Boot func(ctx context.Context, snapshot *nodev1.SnapshotRef, req *nodev1.HoldViewersRequest) (Sandbox, error)

// Viewers is the viewers of a node.
type Viewers struct {
	boot Boot
	// places has a token for each sandbox, from before its boot to after its end.
	places chan struct{}

	mu sync.Mutex
	// all has those that were let go longest ago first.
	all []*viewer
	// released is closed when a viewer is next let go.
	released chan struct{}
}

type viewer struct {
	organisation, snapshotID string

	holders int
	idle    *time.Timer
	end     context.CancelFunc

	// booted is closed once sandbox or err is set.
	booted  chan struct{}
	sandbox Sandbox
	err     error
	// gone is closed once it has no sandbox any more.
	gone chan struct{}
}

// New returns an empty set of viewers.
func New(boot Boot) *Viewers {
	return &Viewers{boot: boot, places: make(chan struct{}, maxViewers), released: make(chan struct{})}
}

// Hold returns once each of the snapshots, which are one organisation's, has a
// viewer. They are held until ctx ends. All are claimed in one step, so that calls
// which need two cannot wait for one another.
func (vs *Viewers) Hold(ctx context.Context, req *nodev1.HoldViewersRequest) error {
	giveUp := time.After(queueTime)
	held, released := vs.claim(req)
	for ; held == nil; held, released = vs.claim(req) {
		select {
		case <-released:
		case <-giveUp:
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
	if v := vs.find(organisation, snapshotID); v != nil && v.holders > 0 && v.settled() && v.err == nil {
		return v.sandbox, nil
	}
	return nil, status.Errorf(codes.Unavailable, "the node holds no viewer of snapshot %s", snapshotID)
}

// End ends an organisation's viewers, held or not, and returns once they are gone.
func (vs *Viewers) End(ctx context.Context, organisation string) error {
	vs.mu.Lock()
	ended := slices.DeleteFunc(slices.Clone(vs.all), func(v *viewer) bool { return v.organisation != organisation })
	for _, v := range ended {
		vs.drop(v)
	}
	vs.mu.Unlock()
	for _, v := range ended {
		select {
		case <-v.gone:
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

// claim holds a viewer of each snapshot, or none if there is no room.
func (vs *Viewers) claim(req *nodev1.HoldViewersRequest) (held []*viewer, released <-chan struct{}) {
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
	life, end := context.WithCancel(context.Background())
	v := &viewer{organisation: snapshot.GetOrganisation(), snapshotID: snapshot.GetSnapshotId(), end: end, booted: make(chan struct{}), gone: make(chan struct{})}
	vs.all = append(vs.all, v)
	go func() {
		defer close(v.gone)
		vs.places <- struct{}{}
		defer func() { <-vs.places }()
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
	idle = time.AfterFunc(idleTime, func() {
		vs.mu.Lock()
		defer vs.mu.Unlock()
		if v.idle == idle { // or else it has been held since
			vs.drop(v)
		}
	})
	v.idle = idle
}

func (vs *Viewers) drop(v *viewer) {
	vs.all = slices.DeleteFunc(vs.all, func(other *viewer) bool { return other == v })
	v.end()
}

func (v *viewer) settled() bool {
	select {
	case <-v.booted:
		return true
	default:
		return false
	}
}

func (v *viewer) broken() bool {
	return v.settled() && (v.err != nil || v.sandbox.Status().GetState() != nodev1.SandboxState_SANDBOX_STATE_RUNNING)
}
