package process

import (
	"fmt"
	"os"
	"runtime"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	// overrun is how far past its limit a session may get between two looks. It
	// is a quarter of the least headroom that the host leaves.
	overrun = 64 << 20
	// fillRate, in bytes a second, is about the fastest that memory is taken.
	fillRate = 2 << 30
	maxPause = time.Second
	// smallCommand is spared within the overrun, so that rm still works when it is
	// files in /dev/shm that hold the memory.
	smallCommand = 16 << 20
	// killWait is the longest wait for a killed command's memory to come back.
	killWait = 2 * time.Second
)

// kernelKillsForMemory is true of Linux, whose killer never picks PID 1, and
// false of gVisor.
func kernelKillsForMemory() bool {
	_, err := os.Stat("/proc/sys/vm/oom_kill_allocating_task")
	return err == nil
}

// watchMemory ends the largest command when the session is over its limit. It
// looks more often the less is left, and not at all while nothing runs.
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

// checkMemory returns how long the next look can wait.
func (t *Table) checkMemory() time.Duration {
	limit := t.memoryLimit.Load()
	if limit == 0 {
		return maxPause
	}
	used := memoryCeiling()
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
		largest *Process
		most    uint64
	)
	for p := range t.liveNow() {
		if bytes := p.group.Memory(); bytes > most && !p.group.Empty() {
			largest, most = p, bytes
		}
	}
	if largest == nil || most < smallCommand && !evenIfSmall {
		return
	}
	t.kills.add(largest)
	largest.kill(coppicev1.ExitReason_EXIT_REASON_OUT_OF_MEMORY)
	// Looking again too soon would blame the next command for the same memory.
	for start := time.Now(); time.Since(start) < killWait && !largest.group.Empty(); {
		time.Sleep(5 * time.Millisecond)
	}
}

// memoryCeiling is cheap to ask for, but counts mapped files and the daemon.
func memoryCeiling() uint64 {
	var info unix.Sysinfo_t
	_ = unix.Sysinfo(&info)
	if info.Freeram == 0 {
		return ^uint64(0) // the count stops at the total
	}
	return (info.Totalram - info.Freeram) * uint64(info.Unit)
}

// memoryUsed is what commands hold and the host cannot take back. gVisor counts
// files in memory as anonymous pages.
func memoryUsed() uint64 {
	info, _ := os.ReadFile("/proc/meminfo")
	_, line, _ := strings.Cut(string(info), "AnonPages:")
	var kibibytes uint64
	_, _ = fmt.Sscan(line, &kibibytes)
	var daemon runtime.MemStats
	runtime.ReadMemStats(&daemon)
	used := kibibytes << 10
	return used - min(used, daemon.Sys-daemon.HeapReleased)
}
