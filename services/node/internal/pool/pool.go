// Package pool starts sandboxes in advance, so that a create does not wait for a launch.
package pool

import (
	"context"
	"crypto/sha256"
	"fmt"
	"log/slog"
	"os"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/rpc"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	"github.com/coppice/coppice/services/node/internal/images"
	"github.com/coppice/coppice/services/node/internal/sandbox"
)

const (
	// refillDelay keeps a refill from competing with the first command of the
	// create that caused it.
	refillDelay = 100 * time.Millisecond
	retryDelay  = time.Second
)

// Pool hands out sandboxes that are not bound to a session yet. It never reuses a sandbox.
type Pool struct {
	host        *sandbox.Host
	images      *images.Images
	guestDigest [sha256.Size]byte
	building    singleflight.Group
	wake        chan struct{}
	// waitingCreates counts the creates that are waiting for a launch.
	waitingCreates atomic.Int32

	mu     sync.Mutex
	demand demand
	warm   map[Shape][]*sandbox.Sandbox
	stats  Stats
}

// Stats holds the pool's size and counters.
type Stats struct {
	Warm         map[Shape]int
	Hits, Misses uint64
	// Problem is why the last refill failed.
	Problem string
}

// New returns an empty pool, which Run fills.
func New(host *sandbox.Host, imageStore *images.Images) (*Pool, error) {
	guest, err := os.ReadFile(host.Config.GuestPath)
	if err != nil {
		return nil, fmt.Errorf("node.guest_path: %w", err)
	}
	return &Pool{
		host: host, images: imageStore, guestDigest: sha256.Sum256(guest), wake: make(chan struct{}, 1),
		demand: newDemand(host.Config.PoolSize, host.Config.PoolGrowth), warm: map[Shape][]*sandbox.Sandbox{},
	}, nil
}

// SetDefaultShape sets the shape that is kept warm regardless of demand.
func (p *Pool) SetDefaultShape(shape Shape) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.demand.defaultShape != shape {
		p.demand.defaultShape = shape
		p.requestRefill()
	}
}

// Take returns a warm sandbox of that shape, or else launches one.
func (p *Pool) Take(ctx context.Context, shape Shape) (*sandbox.Sandbox, error) {
	defer p.requestRefill()
	if taken := p.takeWarm(shape); taken != nil {
		return taken, nil
	}
	p.waitingCreates.Add(1)
	defer p.waitingCreates.Add(-1)
	launched, err := p.launch(ctx, shape)
	if err == nil {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.demand.recordCreate(shape, true)
	}
	return launched, err
}

func (p *Pool) takeWarm(shape Shape) *sandbox.Sandbox {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.dropUnwanted()
	if len(p.warm[shape]) == 0 {
		p.stats.Misses++
		return nil
	}
	p.stats.Hits++
	p.demand.recordCreate(shape, false)
	taken := p.warm[shape][0]
	p.warm[shape] = slices.Delete(p.warm[shape], 0, 1)
	return taken
}

// Stats returns the pool's current size and counters.
func (p *Pool) Stats() Stats {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.dropUnwanted()
	p.stats.Warm = map[Shape]int{}
	for shape, waiting := range p.warm {
		p.stats.Warm[shape] = len(waiting)
	}
	return p.stats
}

// dropUnwanted discards the sandboxes that have ended, and those in excess of demand.
func (p *Pool) dropUnwanted() {
	for shape, waiting := range p.warm {
		kept := 0
		p.warm[shape] = slices.DeleteFunc(waiting, func(s *sandbox.Sandbox) bool {
			if s.State() != nodev1.SandboxState_SANDBOX_STATE_ENDED && kept < p.demand.wanted(shape) {
				kept++
				return false
			}
			go s.Discard()
			p.requestRefill()
			return true
		})
		if kept == 0 {
			delete(p.warm, shape)
		}
	}
}

func (p *Pool) requestRefill() {
	select {
	case p.wake <- struct{}{}:
	default:
	}
}

// Run refills the pool to match demand until ctx ends, and then empties it.
func (p *Pool) Run(ctx context.Context) {
	defer p.empty()
	p.dropOldBases()
	periods := time.NewTicker(demandPeriod)
	defer periods.Stop()
	for ctx.Err() == nil {
		// While creates keep every CPU busy, a refill would only slow them down.
		if shape, short := p.mostNeeded(periods.C); !short || int(p.waitingCreates.Load()) >= runtime.NumCPU() {
			select {
			case <-p.wake:
				_ = rpc.Sleep(ctx, refillDelay)
			case <-time.After(retryDelay):
			case <-ctx.Done():
			}
		} else if err := p.add(ctx, shape); err != nil && ctx.Err() == nil {
			slog.Warn("could not fill the warm pool", "error", err)
			_ = rpc.Sleep(ctx, retryDelay)
		}
	}
}

// mostNeeded returns, among the shapes below their target, the one with the fewest sandboxes.
func (p *Pool) mostNeeded(periods <-chan time.Time) (shape Shape, short bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	select {
	case <-periods:
		p.demand.endPeriod()
	default:
	}
	p.dropUnwanted()
	for _, candidate := range p.demand.shapes() {
		if has := len(p.warm[candidate]); has < p.demand.wanted(candidate) && (!short || has < len(p.warm[shape])) {
			shape, short = candidate, true
		}
	}
	if !short {
		p.stats.Problem = ""
	}
	return shape, short
}

func (p *Pool) add(ctx context.Context, shape Shape) error {
	fresh, err := p.prepare(ctx, shape)
	defer p.host.RequestReport()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stats.Problem = status.Convert(err).Message()
	if err == nil {
		p.warm[shape] = append(p.warm[shape], fresh)
	}
	return err
}

func (p *Pool) prepare(ctx context.Context, shape Shape) (*sandbox.Sandbox, error) {
	if err := p.host.Volume.CheckFreeSpace(); err != nil {
		return nil, err
	}
	fresh, err := p.launch(ctx, shape)
	if err != nil {
		return nil, err
	}
	if err := fresh.WarmUp(ctx); err != nil {
		fresh.Discard()
		return nil, err
	}
	return fresh, nil
}

func (p *Pool) empty() {
	p.mu.Lock()
	defer p.mu.Unlock()
	var discards sync.WaitGroup
	for _, waiting := range p.warm {
		for _, s := range waiting {
			discards.Go(s.Discard)
		}
	}
	discards.Wait()
	clear(p.warm)
}
