package process

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"

	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// maxPendingKills limits the kills that wait for the node to read them. Beyond it, the oldest is
// dropped.
const maxPendingKills = 64

// killLog holds the out-of-memory kills that the node has not acknowledged. Acknowledged ones are
// dropped, so a fork or a restored session does not report them again.
type killLog struct {
	mu      sync.Mutex
	count   uint64
	pending []*guestv1.OutOfMemoryKill
	// added, if not nil, is closed at the next kill.
	added chan struct{}
}

// add records that p's processes were killed, unless that is already recorded.
func (l *killLog) add(p *Process) {
	if p.outOfMemory.Swap(true) {
		return
	}
	described := p.Describe()
	exit := described.GetExit()
	l.record(&guestv1.OutOfMemoryKill{
		ProcessId: p.id, CommandLine: fmt.Sprintf("%.200s", strings.Join(described.GetCommand().GetArgs(), " ")),
		Background: !p.followed || exit != nil && exit.GetReason() != coppicev1.ExitReason_EXIT_REASON_OUT_OF_MEMORY,
	})
}

func (l *killLog) record(kill *guestv1.OutOfMemoryKill) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.count++
	kill.Number, l.pending = l.count, append(l.pending, kill)
	l.pending = l.pending[max(0, len(l.pending)-maxPendingKills):]
	if l.added != nil {
		close(l.added)
		l.added = nil
	}
}

// NextOutOfMemoryKill acknowledges the kills up to the one numbered after, and waits for the next.
func (t *Table) NextOutOfMemoryKill(ctx context.Context, after uint64) (*guestv1.OutOfMemoryKill, error) {
	for {
		kill, added := t.kills.next(after)
		if kill != nil {
			return kill, nil
		}
		select {
		case <-added:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// next returns a kill, or else a channel to wait on.
func (l *killLog) next(after uint64) (*guestv1.OutOfMemoryKill, <-chan struct{}) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.pending = slices.DeleteFunc(l.pending, func(kill *guestv1.OutOfMemoryKill) bool { return kill.GetNumber() <= after })
	if len(l.pending) > 0 {
		return l.pending[0], nil
	}
	if l.added == nil {
		l.added = make(chan struct{})
	}
	return nil, l.added
}
