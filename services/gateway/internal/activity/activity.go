// Package activity tracks whether a sandbox has network requests in progress. A sandbox that has is not
// idle, and is not put to sleep.
package activity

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
	// minBusyTime is the shortest time for which a sandbox is reported busy, so that a burst of requests
	// causes one report.
	minBusyTime = 500 * time.Millisecond
	// replyTimeout is how long a stream counts as waiting for a reply after the guest has sent data. It is
	// limited because that data may have been just an acknowledgement.
	replyTimeout = 15 * time.Minute
)

// Tracker tracks one sandbox's transfers.
type Tracker struct {
	created time.Time
	// changed is signalled when there has been activity since the last check.
	changed chan struct{}

	mu        sync.Mutex
	transfers map[*Transfer]struct{}
}

// Transfer is an HTTP request, or a stream of bytes that the gateway does not interpret.
type Transfer struct {
	tracker *Tracker
	// busyUntil is when the transfer stops counting as active, measured from the tracker's creation.
	busyUntil atomic.Int64
}

// NewTracker returns a tracker with no transfers.
func NewTracker() *Tracker {
	return &Tracker{created: time.Now(), changed: make(chan struct{}, 1), transfers: map[*Transfer]struct{}{}}
}

// Begin adds a request, which is active until End is called, even if it transfers nothing.
func (t *Tracker) Begin() *Transfer {
	x := &Transfer{tracker: t}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.transfers[x] = struct{}{}
	x.setBusyUntil(math.MaxInt64)
	return x
}

// End removes the transfer.
func (x *Transfer) End() {
	x.tracker.mu.Lock()
	defer x.tracker.mu.Unlock()
	delete(x.tracker.transfers, x)
}

// TrackStream turns the transfer into a stream, which must be read through the returned readers. A stream
// is active while bytes move, and while the guest is waiting for a reply.
func (x *Transfer) TrackStream(fromGuest, fromHost io.Reader) (guest, host io.Reader) {
	x.setBusyUntil(0)
	return notifyingReader{fromGuest, func() { x.setBusyUntil(time.Since(x.tracker.created) + replyTimeout) }},
		notifyingReader{fromHost, func() { x.setBusyUntil(0) }}
}

func (x *Transfer) setBusyUntil(until time.Duration) {
	x.busyUntil.Store(int64(until))
	select {
	case x.tracker.changed <- struct{}{}:
	default:
	}
}

// Report calls report with false, and then after each change, until ctx ends.
func (t *Tracker) Report(ctx context.Context, report func(busy bool)) {
	for ctx.Err() == nil {
		report(false)
		select {
		case <-t.changed:
		case <-ctx.Done():
			return
		}
		report(true)
		for busy := true; busy; {
			busy = rpc.Sleep(ctx, minBusyTime) == nil && t.busy()
		}
	}
}

func (t *Tracker) busy() bool {
	select {
	case <-t.changed:
		return true
	default:
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	now := int64(time.Since(t.created))
	for x := range t.transfers {
		if x.busyUntil.Load() > now {
			return true
		}
	}
	return false
}

// notifyingReader calls onRead whenever it has read data.
type notifyingReader struct {
	from   io.Reader
	onRead func()
}

func (r notifyingReader) Read(p []byte) (int, error) {
	n, err := r.from.Read(p)
	if n > 0 {
		r.onRead()
	}
	return n, err
}
