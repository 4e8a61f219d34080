package sharednet

import (
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// trapTag tells the filter's SIGSYS from any other.
	trapTag = 0xc0de
	// pass, as the sixth argument, lets a call through the filter. None of the calls has that many.
	pass, passArgument = 0x5ca1ab1e, 5
)

// TrapSocketCalls makes the calling thread, and all that it starts, get SIGSYS in place of bind, connect
// and a debugger's PTRACE_TRACEME. Its tracer takes that signal. gVisor has no seccomp notifications, and
// cannot save a thread that SECCOMP_RET_TRACE has stopped.
func TrapSocketCalls() error {
	const (
		load, equals, result = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, unix.BPF_RET | unix.BPF_K
		// These are offsets in struct seccomp_data.
		number, firstArgument, sixthArgument = 0, 16, 56
	)
	filter := []unix.SockFilter{
		{Code: load, K: number},
		{Code: equals, K: unix.SYS_BIND, Jt: 4},
		{Code: equals, K: unix.SYS_CONNECT, Jt: 3},
		{Code: equals, K: unix.SYS_PTRACE, Jf: 5},
		{Code: load, K: firstArgument},
		{Code: equals, K: unix.PTRACE_TRACEME, Jf: 3},
		{Code: load, K: sixthArgument},
		{Code: equals, K: pass, Jt: 1},
		{Code: result, K: unix.SECCOMP_RET_TRAP | trapTag},
		{Code: result, K: unix.SECCOMP_RET_ALLOW},
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(&program))); errno != 0 {
		return os.NewSyscallError("seccomp", errno)
	}
	return nil
}
