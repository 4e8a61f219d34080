package pending

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/guest/internal/registers"
	"github.com/coppice/coppice/internal/rpc"
)

const (
	// An idle server wakes occasionally, so a running thread is sampled again.
	attempts   = 100
	retryDelay = 5 * time.Millisecond
	// stopTimeout is how long a traced thread may take to stop.
	stopTimeout = time.Second
)

// observe returns what a thread waits for.
func observe(ctx context.Context, pid, tid int) wait {
	dir := fmt.Sprintf("/proc/%d/task/%d", pid, tid)
	for range attempts {
		switch state, _, _ := strings.Cut(readStatus(dir)["State"], " "); state {
		case "":
			return wait{}
		case "T", "Z":
			return wait{kind: other}
		case "S":
			if c, ok := blockedIn(dir, tid); ok {
				return classify(c, func(address uint64, unit time.Duration) time.Duration { return readTime(tid, address, unit) })
			}
		}
		if rpc.Sleep(ctx, retryDelay) != nil {
			break
		}
	}
	return wait{}
}

// blockedIn returns the system call that a thread is blocked in. Linux shows it in /proc. gVisor
// does not, so there the thread is stopped briefly, as it is for every full snapshot.
func blockedIn(dir string, tid int) (c call, ok bool) {
	text, err := os.ReadFile(dir + "/syscall")
	if errors.Is(err, fs.ErrNotExist) {
		return trace(tid, func() {})
	}
	a := &c.args
	_, err = fmt.Sscan(string(text), &c.number, &a[0], &a[1], &a[2], &a[3], &a[4], &a[5])
	return c, err == nil
}

// tracing serialises calls of trace, since a thread can have only one tracer.
var tracing sync.Mutex

// errRestartAlways is ERESTARTNOINTR, for which the kernel repeats a call with its original arguments.
const errRestartAlways = 513

// interruptions are what a blocked call returns to the kernel when it is interrupted:
// EINTR, ERESTARTSYS, ERESTARTNOINTR, ERESTARTNOHAND and ERESTART_RESTARTBLOCK.
var interruptions = []int64{-4, -512, -errRestartAlways, -514, -516}

// trace reads a thread's system call from its registers. A thread that was waiting to open a named
// pipe stays stopped until hold returns, which may be after trace returns.
func trace(tid int, hold func()) (c call, ok bool) {
	tracing.Lock()
	defer tracing.Unlock()
	done := make(chan struct{})
	go func() {
		finish := sync.OnceFunc(func() { close(done) })
		defer finish()
		// The tracer is this OS thread. If it stays locked, it exits with the goroutine, which is
		// the only way to detach from a tracee that has not stopped.
		runtime.LockOSThread()
		if unix.PtraceSeize(tid) != nil {
			runtime.UnlockOSThread()
			return
		}
		stop, stopped := interrupt(tid)
		if !stopped {
			return
		}
		r, err := registers.Load(tid)
		c, ok = callOf(r), err == nil && slices.Contains(interruptions, r.Result())
		// If a signal came first and stopped the thread, it must still be delivered.
		var signal uintptr
		if stop.Code>>8 != unix.PTRACE_EVENT_STOP {
			signal, ok = uintptr(stop.Signo), false
		}
		if ok && repeatOpen(tid, r) {
			finish()
			hold()
		}
		if _, _, errno := unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_DETACH, uintptr(tid), 0, signal, 0, 0); errno == 0 {
			runtime.UnlockOSThread()
		}
	}()
	<-done
	return c, ok
}

func callOf(r *registers.Call) call {
	c := call{number: r.Number()}
	for i := range c.args {
		c.args[i] = r.Argument(i)
	}
	if !registers.KeepsFirstArgument {
		c.args[0] = unknownArgument
	}
	return c
}

// interrupt stops a tracee, and returns why it stopped. It polls, because the daemon's reaper
// consumes all of wait4's notifications.
func interrupt(tid int) (stop unix.Siginfo, stopped bool) {
	const step = 200 * time.Microsecond
	if unix.PtraceInterrupt(tid) != nil {
		return stop, false
	}
	for range stopTimeout / step {
		if _, _, errno := unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_GETSIGINFO, uintptr(tid), 0, uintptr(unsafe.Pointer(&stop)), 0, 0); errno == 0 {
			return stop, true
		}
		time.Sleep(step)
	}
	return stop, false
}

// readTime reads a timespec or timeval from a thread's memory. If that fails, it returns the
// longest duration.
func readTime(tid int, address uint64, unit time.Duration) time.Duration {
	var fields [2]uint64
	local := unix.Iovec{Base: (*byte)(unsafe.Pointer(&fields)), Len: uint64(unsafe.Sizeof(fields))}
	_, err := unix.ProcessVMReadv(tid, []unix.Iovec{local}, []unix.RemoteIovec{{Base: uintptr(address), Len: int(local.Len)}}, 0)
	if err != nil || fields[0] > math.MaxInt32 {
		return math.MaxInt64
	}
	return time.Duration(fields[0])*time.Second + time.Duration(fields[1])*unit
}
