// Package pool starts sandboxes, and keeps some ready for the templates and snapshots that are in
// use, so that a create or a fork does not wait for a launch.
package pool

import (
	"context"
	"crypto/sha256"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	"github.com/coppice/coppice/services/node/internal/images"
	"github.com/coppice/coppice/services/node/internal/sandbox"
)

// firstCommandTime is how long after a start its caller is taken to be waiting for a first command.
const firstCommandTime = 50 * time.Millisecond

// Pool hands out sandboxes that are not bound to a session yet. It never reuses a sandbox.
type Pool struct {
	host        *sandbox.Host
	images      *images.Images
	guestDigest [sha256.Size]byte
	building    singleflight.Group
	launches    launchQueue
	wake        chan struct{}
	readMemory  func() hostMemory

	mu     sync.Mutex
	demand demand
	warm   map[source][]*sandbox.Sandbox
	early  map[source]*earlyLaunch
	jobs   map[*job]bool
	// callers counts those who are waiting for a start or for its first command.
	callers  int
	draining bool
	stats    Stats
}

// Stats holds the pool's size and counters.
type Stats struct {
	Warm         []*nodev1.WarmPool
	Hits, Misses uint64
	// Problem is why the last refill of the default pool failed.
	Problem string
}

// New returns an empty pool, which Run fills.
func New(host *sandbox.Host, imageStore *images.Images) (*Pool, error) {
	guest, err := os.ReadFile(host.Config.GuestPath)
	if err != nil {
		return nil, fmt.Errorf("node.guest_path: %w", err)
	}
	return &Pool{
		host: host, images: imageStore, guestDigest: sha256.Sum256(guest), wake: make(chan struct{}, 1), readMemory: readHostMemory,
		demand: newDemand(host.Config.PoolSize, host.Config.PoolGrowth), warm: map[source][]*sandbox.Sandbox{}, jobs: map[*job]bool{},
		early: map[source]*earlyLaunch{}, launches: newLaunchQueue(),
	}, nil
}

// Start returns a sandbox for a request, once bind has accepted it. It is a warm one if possible.
func (p *Pool) Start(ctx context.Context, req *nodev1.StartSandboxRequest, bind func(*sandbox.Sandbox) error) (*sandbox.Sandbox, error) {
	p.update(func() { p.callers++ })
	defer func() {
		time.AfterFunc(firstCommandTime, func() {
			p.update(func() { p.callers-- })
			p.requestRefill()
		})
	}()
	from := newSource(req.GetTemplate().GetDigest(), req.GetSize(), req.GetSnapshot(), req.GetDiskOnly())
	// A session continues from a snapshot only once.
	pooled := !req.GetContinues() && (req.GetSnapshot() == nil || from.organisation == req.GetRef().GetOrganisation())
	if pooled {
		if sb := p.take(from); sb != nil {
			err := bind(sb)
			if err == nil {
				return sb, nil
			}
			sb.Discard()
			if ctx.Err() != nil {
				return nil, err
			}
			slog.Warn("a warm sandbox could not be used, so another is started", "error", err)
		}
	}

	launch := p.launch
	if pooled {
		launch = p.claimOrLaunch
	}
	sb, spec, err := launch(ctx, from)
	if err != nil {
		return nil, err
	}
	if err := bind(sb); err != nil {
		sb.Discard()
		return nil, err
	}
	// The operator's template is no snapshot for the disk to be compared with.
	if req.GetSnapshot() != nil {
		sb.FlushBootWrites()
	}
	if pooled {
		// Builds and recoveries boot from disks that nobody else will, and a rollback is seldom repeated.
		oneOff := req.GetSnapshot() == nil || !spec.WithMemory || req.GetRef().GetGeneration() > 1
		bytes := p.footprint(spec)
		p.update(func() { p.demand.recordMiss(from, time.Now(), bytes, oneOff) })
	}
	return sb, nil
}

func (p *Pool) take(from source) *sandbox.Sandbox {
	p.mu.Lock()
	defer p.mu.Unlock()
	taken := p.takeLocked(from)
	if taken == nil {
		p.stats.Misses++
	} else {
		p.stats.Hits++
	}
	return taken
}

func (p *Pool) takeLocked(from source) *sandbox.Sandbox {
	i := slices.IndexFunc(p.warm[from], alive)
	if i < 0 {
		return nil
	}
	p.demand.recordHit(from, time.Now())
	taken := p.warm[from][i]
	p.warm[from] = slices.Delete(p.warm[from], i, i+1)
	return taken
}

// launchInEmpty restores into an empty sandbox if one waits. It needs no foresight of the snapshot,
// so it also serves a restore, a rollback or a fork that happens only once.
func (p *Pool) launchInEmpty(ctx context.Context, spec sandbox.Spec) (*sandbox.Sandbox, error) {
	done, err := p.launches.enter(ctx)
	if err != nil {
		return nil, err
	}
	defer done()
	var empty *sandbox.Sandbox
	if p.host.CanPrepare(spec) {
		from := source{shape: shape{cpus: spec.Size.GetCpus(), memoryBytes: spec.Size.GetMemoryBytes()}, empty: true}
		p.update(func() {
			if empty = p.takeLocked(from); empty == nil {
				p.demand.recordMiss(from, time.Now(), runtimeBytes, false)
			}
		})
	}
	return p.host.LaunchIn(ctx, empty, spec)
}

func alive(sb *sandbox.Sandbox) bool { return sb.State() != nodev1.SandboxState_SANDBOX_STATE_ENDED }

func (p *Pool) update(change func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	change()
}

// SetDefault names the sandboxes that are kept warm regardless of demand.
func (p *Pool) SetDefault(pool *nodev1.WarmPool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if from := sourceOf(pool); p.demand.defaultSource != from {
		p.demand.defaultSource = from
		p.requestRefill()
	}
}

// Follow applies a scheduler's advice, within a second.
func (p *Pool) Follow(advice *nodev1.PoolAdvice) {
	pins := map[source]int{}
	for _, pool := range advice.GetPinned() {
		pins[sourceOf(pool)] += int(pool.GetCount())
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, pool := range advice.GetRetired() {
		delete(p.demand.sources, sourceOf(pool))
	}
	p.demand.setPins(pins)
	p.draining = advice.GetDraining()
}

// DropSnapshots destroys the warm sandboxes of one snapshot, or of all of a session's.
func (p *Pool) DropSnapshots(ref *nodev1.SnapshotRef) {
	p.drop(func(from source) bool {
		return from.snapshot() != nil && from.sessionID == ref.GetSessionId() && (ref.GetSnapshotId() == "" || from.snapshotID == ref.GetSnapshotId())
	})
}

// DropOrganisation destroys the warm sandboxes that hold an organisation's data.
func (p *Pool) DropOrganisation(organisation string) {
	p.drop(func(from source) bool { return from.snapshot() != nil && from.organisation == organisation })
}

// drop forgets some sources, and returns once none of their sandboxes is left.
func (p *Pool) drop(chosen func(source) bool) {
	var pending []*job
	p.update(func() {
		maps.DeleteFunc(p.demand.sources, func(from source, _ *usage) bool { return chosen(from) })
		for from := range p.warm {
			if chosen(from) {
				p.trimLocked(from, 0)
			}
		}
		for j := range p.jobs {
			if chosen(j.from) {
				j.cancel()
				pending = append(pending, j)
			}
		}
	})
	for _, j := range pending {
		<-j.done
	}
}

// Stats returns the pool's current size and counters.
func (p *Pool) Stats() Stats {
	p.mu.Lock()
	defer p.mu.Unlock()
	stats := p.stats
	for from, waiting := range p.warm {
		if p.trimLocked(from, len(waiting)); len(p.warm[from]) > 0 && !from.empty {
			stats.Warm = append(stats.Warm, from.describe(len(p.warm[from])))
		}
	}
	return stats
}
