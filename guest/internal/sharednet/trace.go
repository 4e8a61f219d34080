package sharednet

import (
	"errors"
	"os"
	"runtime"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/guest/internal/registers"
)

// syscallStop is the signal that a stop at the entry or the exit of a system call reports.
const syscallStop = unix.SIGTRAP | 0x80

// tracer handles the stops of a container's threads. Any request can fail because a thread has been
// killed, so those errors are ignored.
type tracer struct {
	Interface
	// passing has the original sixth argument of each thread that is repeating a call with the pass.
	passing map[int]uint64
}

// Trace redirects the socket calls of a thread and of its descendants, until all have ended. It calls
// attached once they can no longer escape it.
func (i Interface) Trace(tid int, attached func()) error {
	runtime.LockOSThread() // A tracer is one thread.
	const options = unix.PTRACE_O_TRACECLONE | unix.PTRACE_O_TRACEFORK | unix.PTRACE_O_TRACEVFORK | unix.PTRACE_O_TRACESYSGOOD | unix.PTRACE_O_EXITKILL
	if err := ptrace(unix.PTRACE_SEIZE, tid, options); err != nil {
		return os.NewSyscallError("ptrace", err)
	}
	attached()
	t := tracer{i, map[int]uint64{}}
	for {
		var status unix.WaitStatus
		switch tid, err := unix.Wait4(-1, &status, unix.WALL, nil); {
		case errors.Is(err, unix.ECHILD):
			return nil
		case errors.Is(err, unix.EINTR):
		case err != nil:
			return os.NewSyscallError("wait4", err)
		case status.Stopped():
			_ = t.resume(tid, int(status>>16), status.StopSignal())
		default:
			delete(t.passing, tid)
		}
	}
}

func (t tracer) resume(tid, event int, signal unix.Signal) error {
	r, err := registers.Load(tid)
	if err != nil {
		return err
	}
	if original, ok := t.passing[tid]; ok {
		if signal == syscallStop && r.Result() == -int64(unix.ENOSYS) {
			return unix.PtraceSyscall(tid, 0) // The call is only starting.
		}
		delete(t.passing, tid)
		r.SetArgument(passArgument, original)
		_ = r.Store(tid)
	}
	switch {
	case event == unix.PTRACE_EVENT_STOP && signal != unix.SIGTRAP:
		return ptrace(unix.PTRACE_LISTEN, tid, 0) // It stays stopped until SIGCONT.
	case event != 0 || signal == syscallStop:
		return unix.PtraceCont(tid, 0)
	}
	fromFilter := signal == unix.SIGSYS && signalInfo(tid).Errno == trapTag
	switch trapped := mayBeTrapped(tid, r) && (fromFilter || hasSignal(tid, "SigPnd", unix.SIGSYS)); {
	case trapped && fromFilter:
		return t.finishCall(tid, r)
	case trapped:
		// Another signal has come first. The thread repeats the call after handling it.
		_ = repeatCall(tid, r)
	case fromFilter:
		signal = 0
	case isFatalFault(tid, signal):
		// No signal ends a container's first process while it is traced. Released, it faults again.
		return ptrace(unix.PTRACE_DETACH, tid, uintptr(signal))
	}
	return unix.PtraceCont(tid, int(signal))
}

// mayBeTrapped reports whether the registers are as they are when the filter has just refused a call.
func mayBeTrapped(tid int, r *registers.Call) bool {
	return slices.Contains([]uint64{unix.SYS_BIND, unix.SYS_CONNECT, unix.SYS_PTRACE}, r.Number()) && r.LooksRefused() && r.FollowsCall(tid)
}

// finishCall supplies the result of a trapped call, or has the thread repeat it with the pass.
func (t tracer) finishCall(tid int, r *registers.Call) error {
	if r.Number() == unix.SYS_PTRACE {
		r.SetArgument(passArgument, pass)
		return errors.Join(repeatCall(tid, r), unix.PtraceDetach(tid)) // A thread can have only one tracer.
	}
	err := t.redirect(tid, r)
	if errors.Is(err, errProceed) {
		t.passing[tid] = r.Argument(passArgument)
		r.SetArgument(passArgument, pass)
		return errors.Join(repeatCall(tid, r), unix.PtraceSyscall(tid, 0))
	}
	errno, _ := errors.AsType[unix.Errno](err)
	r.Leave()
	r.Fail(errno)
	return errors.Join(r.Store(tid), unix.PtraceCont(tid, 0))
}

func repeatCall(tid int, r *registers.Call) error {
	r.Repeat()
	return r.Store(tid)
}

func (t tracer) redirect(tid int, r *registers.Call) error {
	address, ok := readAddress(tid, r.Argument(1), r.Argument(2))
	if !ok {
		return errProceed
	}
	s, ok := borrowSocket(tid, int(int32(r.Argument(0))))
	if !ok {
		return errProceed
	}
	defer unix.Close(s.fd)
	if r.Number() == unix.SYS_BIND {
		return t.bind(s, address)
	}
	return t.connect(s, address)
}

func ptrace(request, tid int, data uintptr) error {
	if _, _, errno := unix.Syscall6(unix.SYS_PTRACE, uintptr(request), uintptr(tid), 0, data, 0, 0); errno != 0 {
		return errno
	}
	return nil
}
