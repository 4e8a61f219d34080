package files

import (
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/guest/internal/awake"
	"github.com/coppice/coppice/guest/internal/stream"
)

const (
	// maxTransfers bounds the threads that transfers hold.
	maxTransfers = 256
	// idleTime is how long a transfer waits for its caller to come back.
	idleTime = 5 * time.Minute
	// chunkSize is how much of a file is moved at a time.
	chunkSize = 128 << 10
)

var errClosed = status.Error(codes.Aborted, "the transfer was closed before it was done: start it again")

// Transfer is a download, which has Output, or an upload, which has Input.
type Transfer struct {
	Input  *stream.Input
	Output *stream.Output

	opened func() error // opens it once, and says how that went
	abort  func()       // set by a successful opening

	// finished is when an upload was written whole. It is then kept only so that
	// a repeat changes nothing.
	finished time.Time

	calls int
	idle  *awake.Timer
}

// Transfers is the open transfers of a sandbox.
type Transfers struct {
	streams *stream.Pool

	mu   sync.Mutex
	byID map[string]*Transfer
}

// NewTransfers returns an empty set of transfers.
func NewTransfers(streams *stream.Pool) *Transfers {
	return &Transfers{streams: streams, byID: map[string]*Transfer{}}
}

// open makes the transfer id with start, unless it is there.
func (ts *Transfers) open(id string, start func(*Transfer) error) error {
	ts.mu.Lock()
	t, ok := ts.byID[id]
	if !ok {
		if len(ts.byID) >= maxTransfers && !ts.forgetOldestFinished() {
			ts.mu.Unlock()
			return status.Errorf(codes.ResourceExhausted, "the session has %d transfers open, which is the most: wait for some to end", maxTransfers)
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

func (ts *Transfers) finish(t *Transfer) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	t.finished = time.Now()
}

func (ts *Transfers) forgetOldestFinished() bool {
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

// Use returns an open transfer, or nil. It is not idle until done is called.
func (ts *Transfers) Use(id string) (t *Transfer, done func()) {
	if t = ts.get(id); t == nil || t.opened() != nil {
		return nil, nil
	}
	return t, ts.hold(id, t)
}

// Close frees a transfer, if it is open, and undoes an unfinished upload.
func (ts *Transfers) Close(id string) {
	if t := ts.get(id); t != nil {
		ts.close(id, t)
	}
}

func (ts *Transfers) get(id string) *Transfer {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	return ts.byID[id]
}

func (ts *Transfers) hold(id string, t *Transfer) (done func()) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	t.calls++
	t.idle.Stop()
	return func() {
		ts.mu.Lock()
		defer ts.mu.Unlock()
		if t.calls--; t.calls == 0 && ts.byID[id] == t {
			t.idle = ts.streams.AfterAbsence(idleTime, func() { ts.close(id, t) })
		}
	}
}

func (ts *Transfers) close(id string, t *Transfer) {
	ts.mu.Lock()
	if ts.byID[id] == t {
		delete(ts.byID, id)
	}
	t.idle.Stop()
	ts.mu.Unlock()
	if t.opened() == nil {
		t.abort()
	}
}
