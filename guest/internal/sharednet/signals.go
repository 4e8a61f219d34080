package sharednet

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

var faults = []unix.Signal{unix.SIGSEGV, unix.SIGBUS, unix.SIGFPE, unix.SIGILL}

// isFatalFault reports whether a thread has stopped for a fault that its process does not handle.
func isFatalFault(tid int, signal unix.Signal) bool {
	if !slices.Contains(faults, signal) || signalInfo(tid).Code <= 0 {
		return false // A process has sent it.
	}
	return !hasSignal(tid, "SigCgt", signal)
}

// hasSignal reports whether one of the sets of signals in a thread's status has a signal.
func hasSignal(tid int, field string, signal unix.Signal) bool {
	set, _ := strconv.ParseUint(statusField(tid, field), 16, 64) // A thread that has gone has none.
	return set&(1<<(signal-1)) != 0
}

// signalInfo describes the signal that a thread has stopped for. It is empty if the thread has gone.
func signalInfo(tid int) (info unix.Siginfo) {
	_, _, _ = unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_GETSIGINFO, uintptr(tid), 0, uintptr(unsafe.Pointer(&info)), 0, 0)
	return info
}

func statusField(tid int, name string) string {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", tid))
	_, rest, _ := strings.Cut(string(status), "\n"+name+":")
	value, _, _ := strings.Cut(rest, "\n")
	return strings.TrimSpace(value)
}
