// Package pace makes the work that nobody waits for give way to the rest.
package pace

import (
	"log/slog"
	"runtime"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

const (
	// MaxWorkers bounds the memory that a host with many cores spends on zstd.
	MaxWorkers = 8
	// niceness is about a tenth of a normal thread's share. With less, Go's garbage
	// collector would keep all threads waiting for this one on a busy host.
	niceness = 10
)

// Pace calls step with 0 to count-1, in any order, and returns when all have ended.
type Pace func(count int, step func(int))

// Foreground runs steps on several cores.
func Foreground(count int, step func(int)) {
	var next atomic.Int64
	var workers sync.WaitGroup
	for range min(runtime.GOMAXPROCS(0), MaxWorkers, count) {
		workers.Go(func() {
			for i := next.Add(1) - 1; i < int64(count); i = next.Add(1) - 1 {
				step(int(i))
			}
		})
	}
	workers.Wait()
}

// Background runs steps on the process's one thread of low priority.
func Background(count int, step func(int)) {
	done := make(chan struct{})
	lowThread() <- func() {
		defer close(done)
		for i := range count {
			step(i)
		}
	}
	<-done
}

// lowThread lasts as long as the process: without privilege its priority cannot be
// raised again.
var lowThread = sync.OnceValue(func() chan<- func() {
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
