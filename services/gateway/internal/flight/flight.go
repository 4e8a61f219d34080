// Package flight knows whether a sandbox has a request in flight, which keeps it
// from being put to sleep.
package flight

import (
	"context"
	"io"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coppice/coppice/internal/rpc"
)

const (
	// linger is how long a board stays busy at least, so that a run of requests
	// makes one report.
	linger = 500 * time.Millisecond
	// answerTime is how long a stream waits after the guest has spoken. Its last word
	// may have been no question, but an acknowledgement.
	answerTime = 15 * time.Minute
)

// Board holds one sandbox's flights.
type Board struct {
	made time.Time
	// moved holds a token if anything has happened since the last look.
	moved chan struct{}

	mu      sync.Mutex
	flights map[*Flight]struct{}
}

// Flight is a request, or a stream of bytes that the gateway does not understand.
type Flight struct {
	board *Board
	// until is the board's age at which it no longer waits.
	until atomic.Int64
}

// NewBoard returns a board with nothing in flight.
func NewBoard() *Board {
	return &Board{made: time.Now(), moved: make(chan struct{}, 1), flights: map[*Flight]struct{}{}}
}

// Begin enters a request, which is in flight until its End, however silent.
func (b *Board) Begin() *Flight {
	f := &Flight{board: b}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.flights[f] = struct{}{}
	f.waitUntil(math.MaxInt64)
	return f
}

// End takes the flight off its board.
func (f *Flight) End() {
	f.board.mu.Lock()
	defer f.board.mu.Unlock()
	delete(f.board.flights, f)
}

// Follow makes the flight a stream, which is to be read through the results. That
// is in flight while bytes move, and while the guest waits, having spoken last.
func (f *Flight) Follow(fromGuest, fromHost io.Reader) (guest, host io.Reader) {
	f.waitUntil(0)
	return noticing{fromGuest, func() { f.waitUntil(time.Since(f.board.made) + answerTime) }},
		noticing{fromHost, func() { f.waitUntil(0) }}
}

func (f *Flight) waitUntil(until time.Duration) {
	f.until.Store(int64(until))
	select {
	case f.board.moved <- struct{}{}:
	default:
	}
}

// Report says that the board is not busy, and then each change, until ctx ends.
func (b *Board) Report(ctx context.Context, report func(busy bool)) {
	for ctx.Err() == nil {
		report(false)
		select {
		case <-b.moved:
		case <-ctx.Done():
			return
		}
		report(true)
		for busy := true; busy; {
			busy = rpc.Sleep(ctx, linger) == nil && b.busy()
		}
	}
}

func (b *Board) busy() bool {
	select {
	case <-b.moved:
		return true
	default:
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	now := int64(time.Since(b.made))
	for f := range b.flights {
		if f.until.Load() > now {
			return true
		}
	}
	return false
}

// noticing is a reader that tells when bytes have come.
type noticing struct {
	from   io.Reader
	notice func()
}

func (r noticing) Read(p []byte) (int, error) {
	n, err := r.from.Read(p)
	if n > 0 {
		r.notice()
	}
	return n, err
}
