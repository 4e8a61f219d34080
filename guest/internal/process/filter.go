package process

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// hasFilter reports whether a descendant is still reading a pipe whose writers have all closed, as
// in `exec > >(filter)`. Unlike a server, such a process is about to exit.
func (p *Process) hasFilter() bool {
	return slices.ContainsFunc(p.group.Processes(), func(pid int) bool {
		input := fmt.Sprintf("/proc/%d/fd/0", pid)
		if target, _ := os.Readlink(input); !strings.HasPrefix(target, "pipe:") || target == p.stdio.inputName {
			return false
		}
		fd, err := unix.Open(input, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
		if err != nil {
			return false
		}
		defer unix.Close(fd)
		pipe := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}
		_, _ = unix.Poll(pipe, 0) // A failure leaves Revents empty.
		return pipe[0].Revents&unix.POLLHUP != 0
	})
}
