package pending

import "golang.org/x/sys/unix"

// Newer architectures lack these calls.
const (
	sysCreat     = unix.SYS_CREAT
	sysEpollWait = unix.SYS_EPOLL_WAIT
	sysOpen      = unix.SYS_OPEN
	sysPause     = unix.SYS_PAUSE
	sysPoll      = unix.SYS_POLL
	sysSelect    = unix.SYS_SELECT
)
