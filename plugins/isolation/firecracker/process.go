package main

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
	"google.golang.org/grpc/status"
)

// process names a process for good, which its id alone does not.
type process struct {
	PID       int    `json:"pid"`
	StartTime string `json:"start_time"`
	BootID    string `json:"boot_id"`
}

func findProcess(pid int) (process, error) {
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return process{}, err
	}
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ESRCH) {
		return process{}, errEnded
	}
	if err != nil {
		return process{}, err
	}
	// proc_pid_stat(5): the start time is field 22, and the name ends field 2.
	fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
	return process{PID: pid, StartTime: fields[22-3], BootID: strings.TrimSpace(string(boot))}, nil
}

// open returns a pidfd, or errEnded, also for a zombie.
func (p process) open() (*os.File, error) {
	fd, err := unix.PidfdOpen(p.PID, 0)
	// The last two are what kernels say when the id has gone to a thread.
	if errors.Is(err, unix.ESRCH) || errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENOENT) {
		return nil, errEnded
	}
	if err != nil {
		return nil, os.NewSyscallError("pidfd_open", err)
	}
	now, err := findProcess(p.PID)
	if err == nil && (now != p || exited(uintptr(fd))) {
		err = errEnded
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

// wait returns when the process has ended. It holds no thread meanwhile.
func (p process) wait(ctx context.Context) error {
	pidfd, err := p.open()
	if errors.Is(err, errEnded) {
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

// check returns errEnded if the process has ended.
func (p process) check() error {
	pidfd, err := p.open()
	if err != nil {
		return err
	}
	return pidfd.Close()
}

// kill returns when the process has ended.
func (p process) kill(ctx context.Context) error {
	pidfd, err := p.open()
	if errors.Is(err, errEnded) {
		return nil
	}
	if err != nil {
		return err
	}
	defer pidfd.Close()
	_ = unix.PidfdSendSignal(int(pidfd.Fd()), unix.SIGKILL, nil, 0) // It may just have ended.
	return p.wait(ctx)
}
