package history

import (
	"errors"
	"fmt"
	"sync"
	"time"
)

// Pulses hears from inside sandboxes, each over a connection of its own, and tells
// whether two of one session were ever alive together. It is safe for concurrent use.
type Pulses struct {
	mu sync.Mutex
	// turns holds, by session, the connections in the order in which they took over.
	turns  map[string][]string
	heard  map[string]int
	faults map[string]error
}

// Hear notes a pulse.
func (p *Pulses) Hear(session, connection string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.turns == nil {
		p.turns, p.heard, p.faults = map[string][]string{}, map[string]int{}, map[string]error{}
	}
	p.heard[session]++
	turns := p.turns[session]
	n := len(turns)
	if n > 0 && turns[n-1] == connection {
		return
	}
	// One return is no fault: a rollback that fails ends its new sandbox, and thaws the old.
	if n >= 3 && turns[n-2] == connection && turns[n-3] == turns[n-1] {
		p.faults[session] = fmt.Errorf("session %s had two live sandboxes at %s: %s and %s", session, time.Now().Format(time.TimeOnly), turns[n-1], connection)
	}
	p.turns[session] = append(turns, connection)
}

// Heard counts a session's pulses.
func (p *Pulses) Heard(session string) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.heard[session]
}

// Check fails for each session that was alive twice.
func (p *Pulses) Check() (faults error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, fault := range p.faults {
		faults = errors.Join(faults, fault)
	}
	return faults
}
