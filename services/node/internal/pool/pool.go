// Package pool keeps sandboxes running ahead of the creates that will want them.
package pool

import (
	"context"
	"crypto/sha256"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"sync"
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
	refillDelay = 30 * time.Millisecond
	retryDelay  = time.Second
)

// Pool hands out sandboxes that are nobody's yet. None is ever taken back.
type Pool struct {
	host        *sandbox.Host
	images      *images.Images
	guestDigest [sha256.Size]byte
	building    singleflight.Group
	// shape is the one that is kept warm.
	shape Shape
	taken chan struct{}

	mu    sync.Mutex
	warm  []*sandbox.Sandbox
	stats Stats
}

// Stats is how the pool is doing.
type Stats struct {
	Warm         int
	Hits, Misses uint64
	// Problem is why the last refill failed.
	Problem string
}

// New returns an empty pool, which Run fills with sandboxes of shape.
func New(host *sandbox.Host, source *images.Images, shape Shape) (*Pool, error) {
	guest, err := os.ReadFile(host.Config.GuestPath)
	if err != nil {
		return nil, fmt.Errorf("node.guest_path: %w", err)
	}
	return &Pool{host: host, images: source, guestDigest: sha256.Sum256(guest), shape: shape, taken: make(chan struct{}, 1)}, nil
}

// Take returns a warm sandbox of that shape, or else launches one.
func (p *Pool) Take(ctx context.Context, shape Shape) (*sandbox.Sandbox, error) {
	p.mu.Lock()
	p.dropEnded()
	if shape != p.shape || len(p.warm) == 0 {
		p.stats.Misses++
		p.mu.Unlock()
		return p.launch(ctx, shape)
	}
	defer p.mu.Unlock()
	p.stats.Hits++
	taken := p.warm[0]
	p.warm = slices.Delete(p.warm, 0, 1)
	p.refill()
	return taken, nil
}

// Stats says how the pool is doing.
func (p *Pool) Stats() Stats {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.dropEnded()
	p.stats.Warm = len(p.warm)
	return p.stats
}

func (p *Pool) dropEnded() {
	p.warm = slices.DeleteFunc(p.warm, func(s *sandbox.Sandbox) bool {
		ended := s.Status().GetState() == nodev1.SandboxState_SANDBOX_STATE_ENDED
		if ended {
			go s.Discard()
			p.refill()
		}
		return ended
	})
}

func (p *Pool) refill() {
	select {
	case p.taken <- struct{}{}:
	default:
	}
}

// Run keeps the pool full until ctx ends, and then empties it.
func (p *Pool) Run(ctx context.Context) {
	defer p.empty()
	for ctx.Err() == nil {
		if p.shape.TemplateDigest == "" || p.Stats().Warm >= p.host.Config.PoolSize {
			select {
			case <-p.taken:
				_ = rpc.Sleep(ctx, refillDelay)
			case <-ctx.Done():
			}
		} else if err := p.add(ctx); err != nil && ctx.Err() == nil {
			slog.Warn("could not fill the warm pool", "error", err)
			_ = rpc.Sleep(ctx, retryDelay)
		}
	}
}

func (p *Pool) add(ctx context.Context) error {
	fresh, err := p.prepare(ctx)
	defer p.host.Notify()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stats.Problem = status.Convert(err).Message()
	if err == nil {
		p.warm = append(p.warm, fresh)
	}
	return err
}

func (p *Pool) prepare(ctx context.Context) (*sandbox.Sandbox, error) {
	if err := p.host.Volume.Admit(); err != nil {
		return nil, err
	}
	fresh, err := p.launch(ctx, p.shape)
	if err != nil {
		return nil, err
	}
	if err := fresh.Rehearse(ctx); err != nil {
		fresh.Discard()
		return nil, err
	}
	return fresh, nil
}

func (p *Pool) empty() {
	p.mu.Lock()
	defer p.mu.Unlock()
	var discards sync.WaitGroup
	for _, s := range p.warm {
		discards.Go(s.Discard)
	}
	discards.Wait()
	p.warm = nil
}
