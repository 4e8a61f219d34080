// Package nonblocking reads and writes descriptors that never block, without telling Go's scheduler.
// Under gVisor every system call lasts long enough for the runtime to take it for blocked, wake
// another thread, and keep polling for the next. That costs more than the call itself.
package nonblocking

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// Read is read(2) on a descriptor that has O_NONBLOCK.
func Read(fd uintptr, p []byte) (int, error) { return call(unix.SYS_READ, fd, p) }

// Write is write(2) on a descriptor that has O_NONBLOCK.
func Write(fd uintptr, p []byte) (int, error) { return call(unix.SYS_WRITE, fd, p) }

func call(number, fd uintptr, p []byte) (int, error) {
	for {
		n, _, errno := unix.RawSyscall(number, fd, uintptr(unsafe.Pointer(unsafe.SliceData(p))), uintptr(len(p)))
		if errno == 0 {
			return int(n), nil
		}
		if errno != unix.EINTR {
			return 0, errno
		}
	}
}
