// Package pending finds processes that use no CPU now but will continue by themselves, and so must
// not be frozen by an idle pause. It classifies each thread by the system call that it is blocked
// in. docs/time-machine.md states the rule for users.
package pending

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/guest/internal/machine"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	none       = coppicev1.AwakeReason_AWAKE_REASON_UNSPECIFIED
	timer      = coppicev1.AwakeReason_AWAKE_REASON_TIMER
	connection = coppicev1.AwakeReason_AWAKE_REASON_CONNECTION
	running    = coppicev1.AwakeReason_AWAKE_REASON_PROCESS

	// maxHousekeeping is the longest timeout that most servers' event loops use for periodic
	// housekeeping. Redis's is 0.1 s, and that of Python's http.server is 0.5 s.
	maxHousekeeping = time.Second
)

// slowHousekeeping lists the programs that are known to use a longer one.
var slowHousekeeping = map[string]time.Duration{"node": 30 * time.Second, "nodejs": 30 * time.Second, "postgres": time.Minute}

// Find returns a process with pending work, if there is one. When it cannot tell, it reports work.
func Find(ctx context.Context) *guestv1.FindPendingWorkResponse {
	// Work can move between processes during a scan, for example from a sleep to its shell. So two
	// scans must find the same processes, all waiting.
	first, found := examineAll(ctx)
	if found.GetReason() != none {
		return found
	}
	second, found := examineAll(ctx)
	if found.GetReason() == none && !slices.Equal(first, second) {
		found.Reason = running
	}
	return found
}

// examineAll stops at the first process that has work pending.
func examineAll(ctx context.Context) (pids []int, _ *guestv1.FindPendingWorkResponse) {
	processes, err := listProcesses()
	if err != nil {
		return nil, &guestv1.FindPendingWorkResponse{Reason: running}
	}
	pids = slices.Sorted(maps.Keys(processes))
	var longest time.Duration
	for _, pid := range pids {
		p := processes[pid]
		reason, timeout := p.examine(ctx, p.isHelper(processes))
		if reason != none {
			return pids, &guestv1.FindPendingWorkResponse{Reason: reason, Process: fmt.Sprintf("%+q, pid %d", p.name, pid)}
		}
		longest = max(longest, timeout)
	}
	return pids, &guestv1.FindPendingWorkResponse{ServerTimeout: durationpb.New(longest)}
}

// examine returns why the process will continue by itself. For an idle server, it returns the
// longest timeout of its event loops instead.
func (p *process) examine(ctx context.Context, helper bool) (reason coppicev1.AwakeReason, timeout time.Duration) {
	threads, err := p.threads()
	if err != nil {
		return running, 0
	}
	forInput := false
	for _, tid := range threads {
		w := observe(ctx, p.pid, tid)
		if reason := p.threadReason(w, helper); reason != none {
			return reason, 0
		}
		if forInput = forInput || w.kind == input; p.isServer() && w.kind == events {
			timeout = max(timeout, w.timeout)
		}
	}
	switch {
	case p.sockets[machine.OutboundConnection] && !forInput:
		return connection, 0 // Data arriving on it would not wake the session.
	case p.isServer() || helper:
		return none, timeout
	case p.hasTimerFile:
		return timer, 0
	case p.sockets[machine.LocalConnection] && !forInput:
		return connection, 0
	}
	return none, 0
}

// threadReason returns why a thread in wait w will continue by itself, or none.
func (p *process) threadReason(w wait, helper bool) coppicev1.AwakeReason {
	switch {
	case w.kind == unknown:
		return running
	case (w.kind == signals || w.kind == reading && !p.isServer() && !helper && !p.isTerminal(w.file)) && p.catchesAlarm:
		return timer // Neither kernel shows whether the alarm is set.
	case !w.timed:
		return none
	case w.kind == events && (helper || p.isServer() && w.timeout <= max(maxHousekeeping, slowHousekeeping[p.program])):
		return none
	case w.kind == runtimeLock && (helper || p.isServer()):
		return none
	}
	return timer
}
