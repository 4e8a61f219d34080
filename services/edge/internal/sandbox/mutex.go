package sandbox

import "sync"

// turns is a lock for each sandbox that is being changed.
type turns struct {
	mu   sync.Mutex
	held map[string]chan struct{}
}

func (t *turns) take(id string) (release func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for t.held[id] != nil {
		free := t.held[id]
		t.mu.Unlock()
		<-free
		t.mu.Lock()
	}
	if t.held == nil {
		t.held = map[string]chan struct{}{}
	}
	t.held[id] = make(chan struct{})
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		close(t.held[id])
		delete(t.held, id)
	}
}
