// Package transfer tracks the streams that are not commands, such as downloads and connections.
// Each is opened once under its caller's id, and is closed if the caller does not return in time.
package transfer

import (
	"context"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/guest/internal/awake"
	"github.com/coppice/coppice/guest/internal/stream"
)

// Transfer has an input, an output or both.
type Transfer struct {
	Input  *stream.Input
	Output *stream.Output
	// Abort frees what the transfer holds.
	Abort func()
	// Flush is set for a watch. It returns once Output has every earlier change.
	Flush func(context.Context) error

	opened func() error // opens the transfer once, and returns the result
	// finished is when the transfer completed. After that, it is kept only so that a retry has no
	// effect.
	finished time.Time

	calls int
	idle  *awake.Timer
}

// Kind describes the transfers in a table.
type Kind struct {
	// Plural is their name in error messages.
	Plural string
	Max    int
	// Idle is how long a transfer waits for its caller to return.
	Idle time.Duration
}

// Table holds a sandbox's open transfers of one kind.
type Table struct {
	Streams *stream.Pool

	kind Kind
	mu   sync.Mutex
	byID map[string]*Transfer
}

// NewTable returns an empty table.
func NewTable(streams *stream.Pool, kind Kind) *Table {
	return &Table{Streams: streams, kind: kind, byID: map[string]*Transfer{}}
}

// Open creates the transfer with an id and calls start to initialise it, unless it already exists.
func (ts *Table) Open(id string, start func(*Transfer) error) error {
	ts.mu.Lock()
	t, ok := ts.byID[id]
	if !ok {
		if len(ts.byID) >= ts.kind.Max && !ts.forgetOldestFinished() {
			ts.mu.Unlock()
			return status.Errorf(codes.ResourceExhausted, "the session has %d %s open, which is the limit: wait for some to end", ts.kind.Max, ts.kind.Plural)
		}
		t = &Transfer{}
		t.opened = sync.OnceValue(func() error { return start(t) })
		ts.byID[id] = t
	}
	ts.mu.Unlock()
	defer ts.hold(id, t)()
	err := t.opened()
	if err != nil {
		ts.close(id, t)
	}
	return err
}

// Finish marks a transfer as complete, so that it can be evicted to make room for a new one.
func (ts *Table) Finish(t *Transfer) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	t.finished = time.Now()
}

func (ts *Table) forgetOldestFinished() bool {
	var oldest *Transfer
	var oldestID string
	for id, t := range ts.byID {
		if !t.finished.IsZero() && (oldest == nil || t.finished.Before(oldest.finished)) {
			oldest, oldestID = t, id
		}
	}
	if oldest != nil {
		oldest.idle.Stop()
		delete(ts.byID, oldestID)
	}
	return oldest != nil
}

// Use returns an open transfer, or nil. Its idle timer does not run until done is called.
func (ts *Table) Use(id string) (t *Transfer, done func()) {
	if t = ts.get(id); t == nil || t.opened() != nil {
		return nil, nil
	}
	return t, ts.hold(id, t)
}

// Close frees a transfer, if it is open.
func (ts *Table) Close(id string) {
	if t := ts.get(id); t != nil {
		ts.close(id, t)
	}
}

// CloseAll starts to free every transfer, and returns a function that waits until they are freed.
func (ts *Table) CloseAll() (wait func()) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	var closing sync.WaitGroup
	for id, t := range ts.byID {
		closing.Go(func() { ts.close(id, t) })
	}
	return closing.Wait
}

func (ts *Table) get(id string) *Transfer {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	return ts.byID[id]
}

func (ts *Table) hold(id string, t *Transfer) (done func()) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	t.calls++
	t.idle.Stop()
	return func() {
		ts.mu.Lock()
		defer ts.mu.Unlock()
		if t.calls--; t.calls == 0 && ts.byID[id] == t {
			t.idle = ts.Streams.AfterCallerTimeout(ts.kind.Idle, func() { ts.close(id, t) })
		}
	}
}

func (ts *Table) close(id string, t *Transfer) {
	ts.mu.Lock()
	if ts.byID[id] == t {
		delete(ts.byID, id)
	}
	t.idle.Stop()
	ts.mu.Unlock()
	if t.opened() == nil {
		t.Abort()
	}
}
