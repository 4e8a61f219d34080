package process

import (
	"os"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/guest/internal/machine"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	// overrun is how far a session may exceed its limit between two checks. It is a quarter of the
	// smallest headroom that the host allows.
	overrun = 64 << 20
	// fillRate is roughly the fastest that a process can allocate memory, in bytes per second.
	fillRate = 2 << 30
	maxPause = time.Second
	// Commands under smallCommand are not killed while the excess is within overrun, so that rm
	// still works when files in /dev/shm hold the memory.
	smallCommand = 16 << 20
	// killWait is how long to wait for a killed command's memory to be freed.
	killWait = 2 * time.Second
)

// kernelHasOOMKiller is true on Linux, whose killer never picks PID 1, and false on gVisor.
func kernelHasOOMKiller() bool {
	_, err := os.Stat("/proc/sys/vm/oom_kill_allocating_task")
	return err == nil
}

// watchMemory kills the largest command when the session exceeds its limit. It checks more often as
// free memory shrinks, and not at all while no command runs.
func (t *Table) watchMemory() {
	for range t.started {
		for pause := overrun * time.Second / fillRate; t.anyLive(); {
			time.Sleep(pause)
			pause = t.checkMemory()
		}
	}
}

func (t *Table) anyLive() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.live) > 0
}

// checkMemory enforces the limit, and returns the time until the next check.
func (t *Table) checkMemory() time.Duration {
	limit := t.memoryLimit.Load()
	if limit == 0 {
		return maxPause
	}
	used := memoryUpperBound()
	if used > limit {
		used = memoryUsed()
	}
	if used > limit {
		t.killLargest(used-limit > overrun)
		return overrun * time.Second / fillRate / 2
	}
	return min(time.Duration(float64(limit-used+overrun)/fillRate*float64(time.Second)), maxPause)
}

func (t *Table) killLargest(evenIfSmall bool) {
	var (
		largest      *Process
		largestBytes uint64
	)
	for p := range t.liveSnapshot() {
		if bytes := p.group.Memory(); bytes > largestBytes && !p.group.Empty() {
			largest, largestBytes = p, bytes
		}
	}
	if t.killLargestContainer(max(largestBytes, smallCommand)) {
		return
	}
	if largest == nil || largestBytes < smallCommand && !evenIfSmall {
		return
	}
	t.kills.add(largest)
	largest.kill(coppicev1.ExitReason_EXIT_REASON_OUT_OF_MEMORY)
	waitEmpty(largest.group)
}

// memoryUpperBound is cheap to read, but includes mapped files and the daemon.
func memoryUpperBound() uint64 {
	var info unix.Sysinfo_t
	_ = unix.Sysinfo(&info)
	if info.Freeram == 0 {
		return ^uint64(0) // Usage may be above the total, which sysinfo cannot show.
	}
	return (info.Totalram - info.Freeram) * uint64(info.Unit)
}

// memoryUsed returns the commands' memory that the host cannot reclaim. gVisor counts in-memory
// files as anonymous pages.
func memoryUsed() uint64 {
	memory, _ := machine.ReadMemory()
	var daemon runtime.MemStats
	runtime.ReadMemStats(&daemon)
	used := memory.Bytes("AnonPages")
	return used - min(used, daemon.Sys-daemon.HeapReleased)
}
