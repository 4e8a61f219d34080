package history

import (
	"errors"
	"fmt"
	"sync"
	"time"
)

// Heartbeats receives heartbeats from inside sandboxes, each over its own connection, and detects
// whether two sandboxes of one session ever ran at once. It is safe for concurrent use.
type Heartbeats struct {
	mu sync.Mutex
	// turns holds, by session, the connections in the order in which they took over.
	turns  map[string][]string
	heard  map[string]int
	faults map[string]error
}

// Record records a heartbeat.
func (p *Heartbeats) Record(session, connection string) {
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
	// Switching back once is allowed: a failed rollback destroys its new sandbox, and resumes the old one.
	if n >= 3 && turns[n-2] == connection && turns[n-3] == turns[n-1] {
		p.faults[session] = fmt.Errorf("session %s had two live sandboxes at %s: %s and %s", session, time.Now().Format(time.TimeOnly), turns[n-1], connection)
	}
	p.turns[session] = append(turns, connection)
}

// Count counts a session's heartbeats.
func (p *Heartbeats) Count(session string) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.heard[session]
}

// Check fails for each session that was alive twice.
func (p *Heartbeats) Check() (faults error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, fault := range p.faults {
		faults = errors.Join(faults, fault)
	}
	return faults
}
