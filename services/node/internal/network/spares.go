package network

import (
	"sync"
	"time"

	"github.com/coppice/coppice/internal/sandboxnet"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
)

const (
	maxSpares = 10
	// refillDelay is how long no slot must have been taken before more are made, so that this does not
	// compete with launches.
	refillDelay = 150 * time.Millisecond
)

// spares are network slots that are made in advance. Only the node's descriptors keep them, so they
// end with it.
type spares struct {
	mu     sync.Mutex
	ready  []*sandboxnet.Slot
	refill *time.Timer
}

// take returns a spare slot, or else a new one.
func (s *spares) take(device isolationv1.NetworkDevice) (*sandboxnet.Slot, error) {
	s.mu.Lock()
	if s.refill == nil {
		s.refill = time.AfterFunc(refillDelay, func() { s.add(device) })
	}
	s.refill.Reset(refillDelay)
	if len(s.ready) == 0 {
		s.mu.Unlock()
		return sandboxnet.NewSlot(device)
	}
	defer s.mu.Unlock()
	slot := s.ready[0]
	s.ready = s.ready[1:]
	return slot, nil
}

// add makes one spare, and schedules the next. A failure is left for a launch to meet and report.
func (s *spares) add(device isolationv1.NetworkDevice) {
	slot, err := sandboxnet.NewSlot(device)
	if err != nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.ready) == maxSpares {
		slot.Close()
	} else if s.ready = append(s.ready, slot); len(s.ready) < maxSpares {
		s.refill.Reset(refillDelay / maxSpares)
	}
}
