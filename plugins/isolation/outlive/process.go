// Package outlive helps a driver keep track of sandboxes that outlive it: processes
// that are not its children, and state that a later run of it must find.
package outlive

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// ErrEnded is the contract's answer to a call on a sandbox that has ended.
var ErrEnded = status.Error(codes.FailedPrecondition, "the sandbox has ended")

// Process identifies a process permanently, unlike a pid, which can be reused.
type Process struct {
	PID       int    `json:"pid"`
	StartTime string `json:"start_time"`
	BootID    string `json:"boot_id"`
}

// Find returns the process that currently has a pid, or ErrEnded.
func Find(pid int) (Process, error) {
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return Process{}, err
	}
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ESRCH) {
		return Process{}, ErrEnded
	}
	if err != nil {
		return Process{}, err
	}
	// proc_pid_stat(5): the start time is field 22, and the name ends field 2.
	fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
	return Process{PID: pid, StartTime: fields[22-3], BootID: strings.TrimSpace(string(boot))}, nil
}

// open returns a pidfd, or ErrEnded, also for a zombie.
func (p Process) open() (*os.File, error) {
	fd, err := unix.PidfdOpen(p.PID, 0)
	// Kernels return the last two when the pid has been reused for a thread.
	if errors.Is(err, unix.ESRCH) || errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENOENT) {
		return nil, ErrEnded
	}
	if err != nil {
		return nil, os.NewSyscallError("pidfd_open", err)
	}
	now, err := Find(p.PID)
	if err == nil && (now != p || exited(uintptr(fd))) {
		err = ErrEnded
	}
	if err == nil {
		err = unix.SetNonblock(fd, true)
	}
	if err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	return os.NewFile(uintptr(fd), "pidfd"), nil
}

func exited(pidfd uintptr) bool {
	for {
		ready, err := unix.Poll([]unix.PollFd{{Fd: int32(pidfd), Events: unix.POLLIN}}, 0)
		if !errors.Is(err, unix.EINTR) {
			return ready > 0
		}
	}
}

// Wait waits for the process to end, without blocking a thread.
func (p Process) Wait(ctx context.Context) error {
	pidfd, err := p.open()
	if errors.Is(err, ErrEnded) {
		return nil
	}
	if err != nil {
		return err
	}
	defer pidfd.Close()
	defer context.AfterFunc(ctx, func() { _ = pidfd.SetDeadline(time.Now()) })()
	poller, err := pidfd.SyscallConn()
	if err != nil {
		return err
	}
	if err = poller.Read(exited); ctx.Err() != nil {
		return status.FromContextError(ctx.Err()).Err()
	}
	return err
}

// Check returns ErrEnded if the process has ended.
func (p Process) Check() error {
	pidfd, err := p.open()
	if err != nil {
		return err
	}
	return pidfd.Close()
}

// Kill kills the process, and waits for it to end.
func (p Process) Kill(ctx context.Context) error {
	pidfd, err := p.open()
	if errors.Is(err, ErrEnded) {
		return nil
	}
	if err != nil {
		return err
	}
	defer pidfd.Close()
	_ = unix.PidfdSendSignal(int(pidfd.Fd()), unix.SIGKILL, nil, 0) // It may just have ended.
	return p.Wait(ctx)
}

// Until polls done until it returns true or an error, for changes that the kernel does not
// announce.
func Until(ctx context.Context, done func() (bool, error)) error {
	for delay := time.Millisecond; ; delay = min(delay+delay/4, 50*time.Millisecond) {
		if ok, err := done(); ok || err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return status.FromContextError(ctx.Err()).Err()
		case <-time.After(delay):
		}
	}
}
