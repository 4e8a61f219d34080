package server

import (
	"context"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/sizes"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/node/internal/sandbox"
)

// rememberFor is how long a session that has left is remembered, so as to refuse
// a start that was delayed on its way. One that comes later still is reaped by
// the scheduler.
const rememberFor = 10 * time.Minute

// roster knows which sandboxes are whose, and refuses stale generations.
type roster struct {
	mu       sync.Mutex
	sessions map[string]*tenant
}

// tenant is one session on this node. It has two sandboxes during a rollback.
type tenant struct {
	// retired is the highest generation that was destroyed.
	retired uint64
	berths  map[uint64]*berth
	emptied time.Time
}

// newest is the highest generation that has a berth.
func (t *tenant) newest() (newest uint64) {
	for generation := range t.berths {
		newest = max(newest, generation)
	}
	return newest
}

// berth is the place of one generation's sandbox, from when its start begins.
type berth struct {
	ref    *nodev1.SandboxRef
	size   *coppicev1.Size
	cancel context.CancelFunc
	// settled is closed once sandbox or err is set.
	settled chan struct{}
	sandbox *sandbox.Sandbox
	err     error
}

func (r *roster) tenant(sessionID string) *tenant {
	if r.sessions[sessionID] == nil {
		r.sessions[sessionID] = &tenant{berths: map[uint64]*berth{}}
	}
	return r.sessions[sessionID]
}

// claim returns the berth of ref. If it is new, the caller must settle it.
func (r *roster) claim(ref *nodev1.SandboxRef, wanted *berth, limit *coppicev1.Size) (*berth, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	t := r.tenant(ref.GetSessionId())
	if existing := t.berths[ref.GetGeneration()]; existing != nil {
		return existing, nil
	}
	if newest := max(t.retired, t.newest()); ref.GetGeneration() <= newest {
		return nil, stale(ref, newest)
	}
	for generation, other := range t.berths {
		if other.live() {
			return nil, status.Errorf(codes.Unavailable, "generation %d of the session still runs", generation)
		}
	}
	had := t.promised()
	t.berths[ref.GetGeneration()] = wanted
	if excess := sizes.Excess(r.promisedLocked(), limit); excess != "" && sizes.Excess(wanted.size, had) != "" {
		delete(t.berths, ref.GetGeneration())
		t.emptied = time.Now()
		return nil, status.Errorf(codes.ResourceExhausted, "the node's %s is all promised to sessions: suspend or delete some, or ask for less", excess)
	}
	return wanted, nil
}

// promised counts only the larger of a sandbox and the one that takes its place.
func (t *tenant) promised() (size *coppicev1.Size) {
	for _, b := range t.berths {
		size = sizes.Max(size, b.size)
	}
	return size
}

// promised is what all sessions have been given.
func (r *roster) promised() *coppicev1.Size {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.promisedLocked()
}

func (r *roster) promisedLocked() *coppicev1.Size {
	total := &coppicev1.Size{}
	for _, t := range r.sessions {
		if len(t.berths) > 0 {
			total = sizes.Sum(total, t.promised())
		}
	}
	return total
}

// adopt enters a sandbox that an earlier run of the node started.
func (r *roster) adopt(s *sandbox.Sandbox) {
	r.mu.Lock()
	defer r.mu.Unlock()
	ref := s.Status().GetRef()
	b := &berth{ref: ref, size: s.Size(), cancel: func() {}, settled: make(chan struct{}), sandbox: s}
	close(b.settled)
	r.tenant(ref.GetSessionId()).berths[ref.GetGeneration()] = b
}

// find returns the sandbox of ref.
func (r *roster) find(ref *nodev1.SandboxRef) (*sandbox.Sandbox, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if t := r.sessions[ref.GetSessionId()]; t != nil {
		if s := t.berths[ref.GetGeneration()].started(); s != nil {
			return s, nil
		}
	}
	return nil, status.Errorf(codes.NotFound, "the node has no sandbox of generation %d of session %s", ref.GetGeneration(), ref.GetSessionId())
}

// findNewest is find, but refuses a sandbox that another has replaced.
func (r *roster) findNewest(ref *nodev1.SandboxRef) (*sandbox.Sandbox, error) {
	r.mu.Lock()
	var err error
	if t := r.sessions[ref.GetSessionId()]; t != nil && t.newest() > ref.GetGeneration() {
		err = stale(ref, t.newest())
	}
	r.mu.Unlock()
	if err != nil {
		return nil, err
	}
	return r.find(ref)
}

// retire bars ref's generation from starting, and returns its berth if it has one.
func (r *roster) retire(ref *nodev1.SandboxRef) *berth {
	r.mu.Lock()
	defer r.mu.Unlock()
	t := r.tenant(ref.GetSessionId())
	t.retired, t.emptied = max(t.retired, ref.GetGeneration()), time.Now()
	return t.berths[ref.GetGeneration()]
}

// vacate frees the berth of ref.
func (r *roster) vacate(ref *nodev1.SandboxRef) {
	r.mu.Lock()
	defer r.mu.Unlock()
	t := r.tenant(ref.GetSessionId())
	delete(t.berths, ref.GetGeneration())
	t.emptied = time.Now()
}

// all returns every sandbox, and forgets the sessions that are long gone.
func (r *roster) all() []*sandbox.Sandbox {
	r.mu.Lock()
	defer r.mu.Unlock()
	var all []*sandbox.Sandbox
	for id, t := range r.sessions {
		if len(t.berths) == 0 && time.Since(t.emptied) > rememberFor {
			delete(r.sessions, id)
		}
		for _, b := range t.berths {
			if s := b.started(); s != nil {
				all = append(all, s)
			}
		}
	}
	return all
}

// of names an organisation's sandboxes, and those on their way.
func (r *roster) of(org string) (refs []*nodev1.SandboxRef) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, t := range r.sessions {
		for _, b := range t.berths {
			if b.ref.GetOrganisation() == org {
				refs = append(refs, b.ref)
			}
		}
	}
	return refs
}

// starting counts the sandboxes that are on their way.
func (r *roster) starting() (count uint32) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, t := range r.sessions {
		for _, b := range t.berths {
			if b.started() == nil {
				count++
			}
		}
	}
	return count
}

// started returns the berth's sandbox, or nil if there is none yet.
func (b *berth) started() *sandbox.Sandbox {
	if b == nil {
		return nil
	}
	select {
	case <-b.settled:
		return b.sandbox
	default:
		return nil
	}
}

func (b *berth) live() bool {
	s := b.started()
	return s == nil || s.Status().GetState() == nodev1.SandboxState_SANDBOX_STATE_RUNNING
}

func stale(ref *nodev1.SandboxRef, newest uint64) error {
	return status.Errorf(codes.Aborted, "generation %d of session %s is stale: the node has seen generation %d",
		ref.GetGeneration(), ref.GetSessionId(), newest)
}
