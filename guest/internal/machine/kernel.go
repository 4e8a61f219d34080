package machine

import (
	"errors"
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Kernel is the guest's kernel, Linux or gVisor.
type Kernel struct {
	// random is opened at boot, before the guest can remove it.
	random *os.File
}

// OpenKernel opens the devices that Kernel needs.
func OpenKernel() (*Kernel, error) {
	random, err := os.Open("/dev/urandom")
	return &Kernel{random: random}, err
}

// SetClock sets the wall clock. gVisor refuses, but its clock follows the host's anyway.
func (*Kernel) SetClock(now time.Time) error {
	at := unix.NsecToTimespec(now.UnixNano())
	if err := unix.ClockSettime(unix.CLOCK_REALTIME, &at); !errors.Is(err, unix.EPERM) {
		return os.NewSyscallError("clock_settime", err)
	}
	return nil
}

// Reseed mixes entropy into the kernel's random number generator. gVisor lacks these calls, and
// gets its random numbers from the host.
func (k *Kernel) Reseed(entropy []byte) error {
	var pool struct { // the kernel's rand_pool_info
		bits, size int32
		data       [512]byte
	}
	pool.size = int32(copy(pool.data[:], entropy))
	pool.bits = 8 * pool.size
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, k.random.Fd(), unix.RNDADDENTROPY, uintptr(unsafe.Pointer(&pool)))
	switch errno {
	case 0:
		return os.NewSyscallError("RNDRESEEDCRNG", unix.IoctlSetInt(int(k.random.Fd()), unix.RNDRESEEDCRNG, 0))
	case unix.ENOTTY:
		return nil
	default:
		return os.NewSyscallError("RNDADDENTROPY", errno)
	}
}
