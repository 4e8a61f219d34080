// Package workers runs CPU-heavy steps: on several cores if a caller is waiting, and otherwise at
// low priority.
package workers

import (
	"log/slog"
	"runtime"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

const (
	// Max bounds the memory that a host with many cores spends on zstd.
	Max = 8
	// niceness gives about a tenth of a normal thread's CPU share. With less, Go's garbage
	// collector would keep all threads waiting for this one on a busy host.
	niceness = 10
)

// Runner calls step with 0 to count-1, in any order, and returns when all calls have returned.
type Runner func(count int, step func(int))

// Foreground runs steps on several cores.
func Foreground(count int, step func(int)) {
	var next atomic.Int64
	var running sync.WaitGroup
	for range min(runtime.GOMAXPROCS(0), Max, count) {
		running.Go(func() {
			for i := next.Add(1) - 1; i < int64(count); i = next.Add(1) - 1 {
				step(int(i))
			}
		})
	}
	running.Wait()
}

// Background runs steps on the process's one low-priority thread.
func Background(count int, step func(int)) {
	done := make(chan struct{})
	lowPriorityThread() <- func() {
		defer close(done)
		for i := range count {
			step(i)
		}
	}
	<-done
}

// lowPriorityThread lasts as long as the process: without privilege its priority cannot be
// raised again.
var lowPriorityThread = sync.OnceValue(func() chan<- func() {
	jobs := make(chan func())
	go func() {
		runtime.LockOSThread()
		if err := unix.Setpriority(unix.PRIO_PROCESS, unix.Gettid(), niceness); err != nil {
			slog.Warn("could not lower the priority of background work", "error", err)
		}
		for job := range jobs {
			job()
		}
	}()
	return jobs
})
