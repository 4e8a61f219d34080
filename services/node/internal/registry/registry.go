// Package registry tracks which sandboxes belong to which sessions. It enforces the node's
// capacity, and the generation rules that keep a session to one running sandbox:
//
//   - A generation cannot start once it has been destroyed, or once a later one has been seen.
//   - A generation cannot start while another is starting, running or resuming.
//   - A generation cannot resume or take calls while the node has a later one.
package registry

import (
	"context"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/node/internal/sandbox"
)

// tombstoneTTL is how long a session is remembered after its last sandbox has gone, in order
// to refuse a delayed start. If a start arrives later still, the scheduler destroys its sandbox.
const tombstoneTTL = 10 * time.Minute

// Registry holds the sandboxes that are bound to sessions.
type Registry struct {
	host *sandbox.Host

	mu       sync.Mutex
	capacity *coppicev1.Size
	sessions map[string]*session
}

// session is the state of one session on this node. It has two slots during a rollback.
type session struct {
	slots map[uint64]*slot
	// destroyed is the highest generation that was destroyed.
	destroyed uint64
	// lastChange is when a slot was last freed or refused.
	lastChange time.Time
}

// slot holds the sandbox of one generation, from the moment its start begins.
type slot struct {
	ref         *nodev1.SandboxRef
	size        *coppicev1.Size
	cancelStart context.CancelFunc
	// resumes counts the calls of Resume in progress.
	resumes int

	// done is closed once the start has set sandbox or err.
	done    chan struct{}
	sandbox *sandbox.Sandbox
	err     error
}

// New returns a registry of the sandboxes adopted from an earlier run of the node service.
func New(host *sandbox.Host, capacity *coppicev1.Size, adopted []*sandbox.Sandbox) *Registry {
	r := &Registry{host: host, capacity: capacity, sessions: map[string]*session{}}
	for _, sb := range adopted {
		ref := sb.Ref()
		s := &slot{ref: ref, size: sb.Size(), cancelStart: func() {}, done: make(chan struct{}), sandbox: sb}
		close(s.done)
		r.sessionLocked(ref).slots[ref.GetGeneration()] = s
	}
	return r
}

// Start reserves ref's generation and capacity, and calls start to create its sandbox. If the
// generation already has a slot, Start returns the result of that start instead. Only
// Destroy cancels the context given to start.
func (r *Registry) Start(ctx context.Context, ref *nodev1.SandboxRef, size *coppicev1.Size, start func(context.Context) (*sandbox.Sandbox, error)) (*sandbox.Sandbox, error) {
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	fresh := &slot{ref: ref, size: size, cancelStart: cancel, done: make(chan struct{})}
	s, err := r.reserve(fresh)
	if err != nil {
		return nil, err
	}
	if s == fresh {
		if s.sandbox, s.err = start(ctx); s.err != nil {
			r.free(ref)
		}
		close(s.done)
	}
	<-s.done
	return s.sandbox, s.err
}

// reserve adds a slot and returns it, or returns the existing slot of the same generation.
func (r *Registry) reserve(fresh *slot) (*slot, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	sess, generation := r.sessionLocked(fresh.ref), fresh.ref.GetGeneration()
	if existing := sess.slots[generation]; existing != nil {
		return existing, nil
	}
	if newest := max(sess.destroyed, sess.newest()); generation <= newest {
		return nil, staleError(fresh.ref, newest)
	}
	for other, s := range sess.slots {
		if s.mayRun() {
			return nil, status.Errorf(codes.Unavailable, "generation %d of the session is still running", other)
		}
	}
	if err := r.checkCapacityLocked(sess, fresh.size); err != nil {
		sess.lastChange = time.Now()
		return nil, err
	}
	sess.slots[generation] = fresh
	return fresh, nil
}

// Resume resumes ref's sandbox, unless a later generation has replaced it.
func (r *Registry) Resume(ctx context.Context, ref *nodev1.SandboxRef, step uint64) error {
	r.mu.Lock()
	s, err := r.findNewestLocked(ref)
	if err != nil {
		r.mu.Unlock()
		return err
	}
	// The sandbox's state is "paused" until the resume ends. No later generation may start meanwhile.
	s.resumes++
	r.mu.Unlock()
	defer func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		s.resumes--
	}()
	return s.sandbox.Resume(ctx, step)
}

// Destroy destroys ref's sandbox if there is one, cancelling its start if necessary. The
// generation can never start again.
func (r *Registry) Destroy(ref *nodev1.SandboxRef) error {
	r.mu.Lock()
	sess := r.sessionLocked(ref)
	sess.destroyed, sess.lastChange = max(sess.destroyed, ref.GetGeneration()), time.Now()
	s := sess.slots[ref.GetGeneration()]
	r.mu.Unlock()
	if s == nil {
		return nil
	}
	s.cancelStart()
	<-s.done
	if s.sandbox != nil {
		if err := s.sandbox.Destroy(); err != nil {
			return err
		}
	}
	r.free(ref)
	if r.host.InFleet {
		// The scheduler may be skipping this node because it was full.
		r.host.RequestReport()
	}
	return nil
}

func (r *Registry) free(ref *nodev1.SandboxRef) {
	r.mu.Lock()
	defer r.mu.Unlock()
	sess := r.sessionLocked(ref)
	delete(sess.slots, ref.GetGeneration())
	sess.lastChange = time.Now()
}

// Find returns ref's sandbox.
func (r *Registry) Find(ref *nodev1.SandboxRef) (*sandbox.Sandbox, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	s, err := r.findLocked(ref)
	return s.started(), err
}

// FindNewest is Find, but it refuses a sandbox that a later generation has replaced.
func (r *Registry) FindNewest(ref *nodev1.SandboxRef) (*sandbox.Sandbox, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	s, err := r.findNewestLocked(ref)
	return s.started(), err
}

func (r *Registry) findLocked(ref *nodev1.SandboxRef) (*slot, error) {
	if sess := r.sessions[ref.GetSessionId()]; sess != nil {
		if s := sess.slots[ref.GetGeneration()]; s.started() != nil {
			return s, nil
		}
	}
	return nil, status.Errorf(codes.NotFound, "the node has no sandbox of generation %d of session %s", ref.GetGeneration(), ref.GetSessionId())
}

func (r *Registry) findNewestLocked(ref *nodev1.SandboxRef) (*slot, error) {
	if sess := r.sessions[ref.GetSessionId()]; sess != nil && sess.newest() > ref.GetGeneration() {
		return nil, staleError(ref, sess.newest())
	}
	return r.findLocked(ref)
}

// All returns every sandbox that has started. It also drops expired tombstones.
func (r *Registry) All() []*sandbox.Sandbox {
	r.mu.Lock()
	defer r.mu.Unlock()
	var all []*sandbox.Sandbox
	for id, sess := range r.sessions {
		if len(sess.slots) == 0 && time.Since(sess.lastChange) > tombstoneTTL {
			delete(r.sessions, id)
		}
		for _, s := range sess.slots {
			if sb := s.started(); sb != nil {
				all = append(all, sb)
			}
		}
	}
	return all
}

// RefsOf lists an organisation's sandboxes, including those that are still starting.
func (r *Registry) RefsOf(organisation string) (refs []*nodev1.SandboxRef) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, sess := range r.sessions {
		for _, s := range sess.slots {
			if s.ref.GetOrganisation() == organisation {
				refs = append(refs, s.ref)
			}
		}
	}
	return refs
}

// Starting counts the sandboxes that are still starting.
func (r *Registry) Starting() (count uint32) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, sess := range r.sessions {
		for _, s := range sess.slots {
			if s.started() == nil {
				count++
			}
		}
	}
	return count
}

// sessionLocked returns ref's session, adding it if it is new.
func (r *Registry) sessionLocked(ref *nodev1.SandboxRef) *session {
	id := ref.GetSessionId()
	if r.sessions[id] == nil {
		r.sessions[id] = &session{slots: map[uint64]*slot{}}
	}
	return r.sessions[id]
}

// newest is the highest generation that has a slot.
func (s *session) newest() (newest uint64) {
	for generation := range s.slots {
		newest = max(newest, generation)
	}
	return newest
}

// started returns the slot's sandbox, or nil if it has none yet.
func (s *slot) started() *sandbox.Sandbox {
	if s == nil {
		return nil
	}
	select {
	case <-s.done:
		return s.sandbox
	default:
		return nil
	}
}

// mayRun reports whether the slot's sandbox is starting, resuming or running.
func (s *slot) mayRun() bool {
	sb := s.started()
	return sb == nil || s.resumes > 0 || sb.State() == nodev1.SandboxState_SANDBOX_STATE_RUNNING
}

func staleError(ref *nodev1.SandboxRef, newest uint64) error {
	return status.Errorf(codes.Aborted, "generation %d of session %s is stale: the node has seen generation %d",
		ref.GetGeneration(), ref.GetSessionId(), newest)
}
