package sandbox

import "sync"

// keyedMutex is a lock for each sandbox id.
type keyedMutex struct {
	mu   sync.Mutex
	held map[string]chan struct{}
}

func (k *keyedMutex) lock(id string) (release func()) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for k.held[id] != nil {
		free := k.held[id]
		k.mu.Unlock()
		<-free
		k.mu.Lock()
	}
	if k.held == nil {
		k.held = map[string]chan struct{}{}
	}
	k.held[id] = make(chan struct{})
	return func() {
		k.mu.Lock()
		defer k.mu.Unlock()
		close(k.held[id])
		delete(k.held, id)
	}
}
