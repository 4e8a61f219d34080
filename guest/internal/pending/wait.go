package pending

import (
	"math"
	"time"

	"golang.org/x/sys/unix"
)

// wait is what a thread is blocked on.
type wait struct {
	kind kind
	// timed is set if the wait has a timeout.
	timed bool
	// timeout is an upper bound on the time left in a timed wait for events.
	timeout time.Duration
	// file is the descriptor that the thread is reading.
	file int
}

type kind int

const (
	// unknown means that the thread is running, or cannot be examined.
	unknown kind = iota
	// other is a sleep, or a wait for a child, a lock or a connection.
	other
	// reading is a wait for data from one file other than standard input.
	reading
	// input is a wait for standard input alone.
	input
	// events is a wait for any of several files, as in an event loop.
	events
	signals
	// runtimeLock is a futex wait with a relative timeout, which is how Go's runtime parks
	// its monitor thread. The timed waits of glibc, and so of Python and Java, are absolute.
	runtimeLock
)

// The futex operations that wait, and the mask that removes their flags.
const futexWait, futexWaitBitset, futexOperation = 0, 9, 0x7f

// unknownArgument stands for a first argument that cannot be read. It passes for a file other than
// standard input, and for an address, which is what keeps a session awake.
const unknownArgument = math.MaxUint64

// call is a system call that a thread is blocked in.
type call struct {
	number uint64
	args   [6]uint64
}

// classify returns what a system call waits for. readTime reads a timespec or timeval, whose second
// field is in the given unit.
func classify(c call, readTime func(address uint64, unit time.Duration) time.Duration) wait {
	afterMilliseconds := func(arg uint64) wait {
		return wait{kind: events, timed: int32(arg) >= 0, timeout: time.Duration(int32(arg)) * time.Millisecond}
	}
	after := func(address uint64, unit time.Duration) wait {
		if address == 0 {
			return wait{kind: events}
		}
		return wait{kind: events, timed: true, timeout: readTime(address, unit)}
	}
	switch a := c.args; c.number {
	case unix.SYS_RESTART_SYSCALL:
		return classify(call{number: restarted(a), args: a}, readTime)
	case unix.SYS_NANOSLEEP, unix.SYS_CLOCK_NANOSLEEP:
		return wait{kind: other, timed: true}
	case sysEpollWait, unix.SYS_EPOLL_PWAIT:
		return afterMilliseconds(a[3])
	case unix.SYS_EPOLL_PWAIT2:
		return after(a[3], time.Nanosecond)
	case sysPoll:
		return afterMilliseconds(a[2]).onFiles(a[1])
	case unix.SYS_PPOLL:
		return after(a[2], time.Nanosecond).onFiles(a[1])
	case sysSelect:
		return after(a[4], time.Microsecond).onSets(a)
	case unix.SYS_PSELECT6:
		return after(a[4], time.Nanosecond).onSets(a)
	case unix.SYS_FUTEX:
		if a[1]&futexOperation == futexWait {
			return wait{kind: runtimeLock, timed: a[3] != 0}
		}
		return wait{kind: other, timed: a[3] != 0}
	case sysPause, unix.SYS_RT_SIGSUSPEND:
		return wait{kind: signals}
	case unix.SYS_RT_SIGTIMEDWAIT:
		return wait{kind: signals, timed: a[2] != 0}
	case unix.SYS_READ, unix.SYS_READV:
		if int32(a[0]) == 0 {
			return wait{kind: input}
		}
		return wait{kind: reading, file: int(int32(a[0]))}
	case unix.SYS_RECVFROM, unix.SYS_RECVMSG:
		return wait{kind: reading, file: int(int32(a[0]))}
	case unix.SYS_WAIT4, unix.SYS_WAITID, unix.SYS_ACCEPT, unix.SYS_ACCEPT4,
		unix.SYS_FLOCK, unix.SYS_FCNTL, sysOpen, unix.SYS_OPENAT, unix.SYS_SEMOP, unix.SYS_MSGRCV:
		return wait{kind: other}
	}
	return wait{}
}

// onFiles reclassifies a poll of no files as a sleep.
func (w wait) onFiles(count uint64) wait {
	if uint32(count) == 0 {
		w.kind = other
	}
	return w
}

// onSets is onFiles for select, whose arguments are the highest descriptor plus one, and three sets.
func (w wait) onSets(args [6]uint64) wait {
	switch {
	case args[1]|args[2]|args[3] == 0:
		w.kind = other
	case uint32(args[0]) == 1:
		w.kind = input
	}
	return w.onFiles(args[0])
}

// restarted guesses from its arguments which call the kernel has restarted after an interruption,
// such as a snapshot. Only sleeps, futex waits and poll are restarted that way. If two calls fit,
// it picks the one that keeps the session awake.
func restarted(args [6]uint64) uint64 {
	const lowestAddress = 1 << 16
	switch second := args[1]; {
	case args[0] < lowestAddress, second == 0, second > math.MaxUint16:
		return unix.SYS_NANOSLEEP
	case second&futexOperation == futexWait, second&futexOperation == futexWaitBitset && (second > futexOperation || args[3] >= lowestAddress):
		return unix.SYS_FUTEX
	}
	return sysPoll
}
