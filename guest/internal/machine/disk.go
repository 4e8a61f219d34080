package machine

import (
	"context"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/internal/rpc"
)

const (
	ioctlResizeFS = 0x40086610 // EXT4_IOC_RESIZE_FS
	sectorSize    = 512
)

// GrowRoot waits until the kernel sees the larger disk, and grows the root filesystem to size
// bytes.
func GrowRoot(ctx context.Context, size uint64) error {
	root, err := os.Open("/")
	if err != nil {
		return err
	}
	defer root.Close()
	var stat unix.Stat_t
	if err := unix.Fstat(int(root.Fd()), &stat); err != nil {
		return os.NewSyscallError("fstat", err)
	}
	for {
		text, err := os.ReadFile(fmt.Sprintf("/sys/dev/block/%d:%d/size", unix.Major(stat.Dev), unix.Minor(stat.Dev)))
		if err != nil {
			return err
		}
		if sectors, _ := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64); sectors*sectorSize >= size {
			break
		}
		if err := rpc.Sleep(ctx, 5*time.Millisecond); err != nil {
			return err
		}
	}
	blocks := size / uint64(stat.Blksize)
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, root.Fd(), ioctlResizeFS, uintptr(unsafe.Pointer(&blocks))); errno != 0 {
		return os.NewSyscallError("EXT4_IOC_RESIZE_FS", errno)
	}
	return nil
}
