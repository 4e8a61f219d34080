package process

import (
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// newProcessGroup creates a process group for a command to join without leading it. Programs
// started from a script do not lead their group, and some behave differently if they do: setsid(1)
// then forks, and exits without waiting. The leader is a child that has already exited, so the
// reaper must not run until the command has joined and release has been called.
func newProcessGroup() (id int, release func(), _ error) {
	if id = forkGroupLeader(); id < 0 {
		return 0, nil, os.NewSyscallError("clone", syscall.Errno(-id))
	}
	return id, func() { _, _ = unix.Wait4(id, nil, unix.WALL, nil) }, nil
}

// forkGroupLeader starts a child that calls setpgid(0, 0) and exits. It returns the child's id, or
// a negated error number. The child shares the daemon's memory and stack, which makes it cheap and
// is why it cannot be written in Go.
func forkGroupLeader() int
