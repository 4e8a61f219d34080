package sharednet

import (
	"errors"
	"math"
	"os"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

// StopAtSocketCalls makes the calling thread, and all that it starts, stop for its tracer at bind and
// connect, and when a debugger starts a program. gVisor has no seccomp notifications, which would need
// no tracer.
func StopAtSocketCalls() error {
	const (
		load, equals, result = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, unix.BPF_RET | unix.BPF_K
		// These are offsets in struct seccomp_data.
		number, firstArgument = 0, 16
	)
	filter := []unix.SockFilter{
		{Code: load, K: number},
		{Code: equals, K: unix.SYS_BIND, Jt: 4},
		{Code: equals, K: unix.SYS_CONNECT, Jt: 3},
		{Code: equals, K: unix.SYS_PTRACE, Jf: 3},
		{Code: load, K: firstArgument},
		{Code: equals, K: unix.PTRACE_TRACEME, Jf: 1},
		{Code: result, K: unix.SECCOMP_RET_TRACE},
		{Code: result, K: unix.SECCOMP_RET_ALLOW},
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(&program))); errno != 0 {
		return os.NewSyscallError("seccomp", errno)
	}
	return nil
}

// Trace redirects the socket calls of a thread and of its descendants, until all have ended. It calls
// attached once they can no longer escape it.
func (i Interface) Trace(tid int, attached func()) error {
	runtime.LockOSThread() // A tracer is one thread.
	const options = unix.PTRACE_O_TRACESECCOMP | unix.PTRACE_O_TRACECLONE | unix.PTRACE_O_TRACEFORK | unix.PTRACE_O_TRACEVFORK | unix.PTRACE_O_EXITKILL
	if err := ptrace(unix.PTRACE_SEIZE, tid, options); err != nil {
		return os.NewSyscallError("ptrace", err)
	}
	attached()
	for {
		var status unix.WaitStatus
		switch tid, err := unix.Wait4(-1, &status, unix.WALL, nil); {
		case errors.Is(err, unix.ECHILD):
			return nil
		case errors.Is(err, unix.EINTR):
		case err != nil:
			return os.NewSyscallError("wait4", err)
		case status.Stopped():
			_ = i.resume(tid, status) // The thread may have been killed.
		}
	}
}

func (i Interface) resume(tid int, status unix.WaitStatus) error {
	switch event, signal := status>>16, status.StopSignal(); {
	case event == 0:
		return unix.PtraceCont(tid, int(signal))
	case event == unix.PTRACE_EVENT_SECCOMP:
		return i.resumeCall(tid)
	case event == unix.PTRACE_EVENT_STOP && signal != unix.SIGTRAP:
		return ptrace(unix.PTRACE_LISTEN, tid, 0) // It stays stopped until SIGCONT.
	}
	return unix.PtraceCont(tid, 0)
}

// resumeCall lets a system call run, or skips it and supplies its result.
func (i Interface) resumeCall(tid int) error {
	var r unix.PtraceRegs
	if err := unix.PtraceGetRegs(tid, &r); err != nil {
		return err
	}
	if r.Orig_rax == unix.SYS_PTRACE {
		return unix.PtraceDetach(tid) // A thread can have only one tracer.
	}
	if err := i.redirect(tid, r); !errors.Is(err, errProceed) {
		errno, _ := errors.AsType[unix.Errno](err)
		r.Orig_rax, r.Rax = math.MaxUint64, -uint64(errno)
		if err := unix.PtraceSetRegs(tid, &r); err != nil {
			return err
		}
	}
	return unix.PtraceCont(tid, 0)
}

func (i Interface) redirect(tid int, r unix.PtraceRegs) error {
	// A container's own seccomp filter can stop it at other calls.
	if r.Orig_rax != unix.SYS_BIND && r.Orig_rax != unix.SYS_CONNECT {
		return unix.ENOSYS
	}
	address, ok := readAddress(tid, r.Rsi, r.Rdx)
	if !ok {
		return errProceed
	}
	s, ok := borrowSocket(tid, int(int32(r.Rdi)))
	if !ok {
		return errProceed
	}
	defer unix.Close(s.fd)
	if r.Orig_rax == unix.SYS_BIND {
		return i.bind(s, address)
	}
	return i.connect(s, address)
}

func ptrace(request, tid int, data uintptr) error {
	if _, _, errno := unix.Syscall6(unix.SYS_PTRACE, uintptr(request), uintptr(tid), 0, data, 0, 0); errno != 0 {
		return errno
	}
	return nil
}
