package process

import (
	"os"
	"os/signal"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

const lastSignal = 64

// caught are the signals that Go's runtime keeps a handler for, and SIGPIPE, which
// the daemon causes itself.
var caught = []unix.Signal{unix.SIGILL, unix.SIGTRAP, unix.SIGBUS, unix.SIGFPE, unix.SIGSEGV, unix.SIGSTKFLT, unix.SIGSYS, unix.SIGPIPE, unix.SIGCHLD}

// BlockFatalSignals stops any signal from ending the daemon. The kernel sends PID 1 only signals
// that it has a handler for, so this removes handlers where it can. Each remaining handler costs
// every command a system call to reset it. Ignoring signals instead would not do, because commands
// would inherit that.
func BlockFatalSignals() {
	unread := make(chan os.Signal, 1)
	for number := unix.Signal(1); number <= lastSignal; number++ {
		switch {
		case number == unix.SIGURG, number == unix.SIGPROF, number >= 32 && number <= 34: // The runtime's own, and harmless.
		case slices.Contains(caught, number):
			signal.Notify(unread, number)
		default:
			// Only Ignore makes the runtime forget its handler.
			signal.Ignore(number)
			var byDefault struct{ handler, flags, restorer, mask uint64 }
			_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(number), uintptr(unsafe.Pointer(&byDefault)), 0, unsafe.Sizeof(byDefault.mask), 0, 0)
		}
	}
}
