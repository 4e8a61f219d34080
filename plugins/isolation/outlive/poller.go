package outlive

import (
	"context"
	"sync"
	"time"
)

// Poller checks many conditions in one loop, which costs far less than a timer for each.
// It sleeps while nobody waits.
type Poller struct {
	Every time.Duration

	mu      sync.Mutex
	waiting map[chan struct{}]func() bool
}

// Until waits until a check finds done true, or until ctx ends. done must not block, and is not
// called after Until returns.
func (p *Poller) Until(ctx context.Context, done func() bool) error {
	met := make(chan struct{})
	p.mu.Lock()
	if p.waiting == nil {
		p.waiting = map[chan struct{}]func() bool{}
		time.AfterFunc(p.Every, p.check)
	}
	p.waiting[met] = done
	p.mu.Unlock()

	select {
	case <-met:
		return nil
	case <-ctx.Done():
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.waiting, met)
		return ctx.Err()
	}
}

func (p *Poller) check() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for met, done := range p.waiting {
		if done() {
			delete(p.waiting, met)
			close(met)
		}
	}
	if len(p.waiting) == 0 {
		p.waiting = nil
	} else {
		time.AfterFunc(p.Every, p.check)
	}
}
