package process

import (
	"maps"
	"os"
	"os/signal"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// sweepDelay lets one sweep serve a burst of orphans.
const sweepDelay = 50 * time.Millisecond

// ending is what wait4 says of a child.
type ending struct {
	unix.WaitStatus
	used unix.Rusage
}

// startReaper reaps main processes, and the orphans that PID 1 inherits.
func (t *Table) startReaper() {
	ended := make(chan os.Signal, 1)
	signal.Notify(ended, unix.SIGCHLD)
	var sweepDue atomic.Bool
	go func() {
		for range ended {
			for {
				pid, wait, p := t.reapOne()
				if pid <= 0 {
					break
				}
				if wait.Stopped() {
					continue // The daemon is tracing it, to see what it waits for.
				}
				if p != nil {
					go t.finish(p, wait)
				} else if !sweepDue.Swap(true) {
					// An orphan may have been its command's last process.
					time.AfterFunc(sweepDelay, func() {
						sweepDue.Store(false)
						t.sweep()
					})
				}
			}
		}
	}()
}

// reapOne collects a child that has ended or stopped, if there is one. If that ends a main process,
// it also returns the command.
func (t *Table) reapOne() (pid int, wait ending, ended *Process) {
	t.starting.Lock()
	defer t.starting.Unlock()
	if pid, _ = unix.Wait4(-1, &wait.WaitStatus, unix.WNOHANG|unix.WALL, &wait.used); !wait.Stopped() {
		ended = t.mains[pid]
		delete(t.mains, pid)
	}
	return pid, wait, ended
}

func (t *Table) finish(p *Process, wait ending) {
	p.finish(wait)
	time.Sleep(reportTime)
	close(p.reported)
	t.mu.Lock()
	t.live[p] = true
	t.mu.Unlock()
	t.release(p)
	t.restock()
}

// sweep releases the commands whose last descendant has ended.
func (t *Table) sweep() {
	for p, mainEnded := range t.liveSnapshot() {
		if mainEnded {
			t.release(p)
		}
	}
}

func (t *Table) release(p *Process) {
	if t.kernelKills && p.group.KilledForMemory() {
		t.kills.add(p)
	}
	if p.release() {
		t.mu.Lock()
		defer t.mu.Unlock()
		delete(t.live, p)
	}
}

func (t *Table) liveSnapshot() map[*Process]bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return maps.Clone(t.live)
}
