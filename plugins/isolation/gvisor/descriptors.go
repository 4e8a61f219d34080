package main

import (
	"context"
	"fmt"
	"math/bits"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/plugins/isolation/outlive"
)

// The sentry holds two host descriptors for each file that the guest has open, and one or two for
// each that is mapped, watched or cached. It does not limit their total, and its control socket
// stops accepting permanently the first time that none is free. So the driver keeps the sentry's
// soft limit below its hard limit, and raises it only when needed.
const (
	// maxHostFiles is Linux's default for fs.nr_open.
	maxHostFiles = 1 << 20
	// maxGuestFiles bounds a process's soft limit on any host.
	maxGuestFiles = 1 << 16
	// memoryPerFile also limits it by the session's memory, since the sentry's record of each open
	// file uses the headroom that the host allows.
	memoryPerFile = 128 << 10
	// minFilesForMemory is the number of files that fits in the smallest headroom.
	minFilesForMemory = 8192

	// nearlyFull is a number of free descriptors too small to start a command.
	nearlyFull = 32
)

// hostFiles is a sentry's hard limit on descriptors.
type hostFiles uint64

// raiseHostFiles raises the limit that sandboxes inherit as far as the host allows.
func raiseHostFiles() (hostFiles, error) {
	var limit syscall.Rlimit
	if err := syscall.Getrlimit(unix.RLIMIT_NOFILE, &limit); err != nil {
		return 0, os.NewSyscallError("getrlimit", err)
	}
	// Only a process with CAP_SYS_RESOURCE may go beyond its hard limit.
	if syscall.Setrlimit(unix.RLIMIT_NOFILE, &syscall.Rlimit{Cur: maxHostFiles, Max: maxHostFiles}) == nil {
		return maxHostFiles, nil
	}
	return hostFiles(limit.Max), nil
}

// guestLimit is the limit of each process in a guest. Two processes can be at the
// soft limit together, and one at the hard limit.
func (h hostFiles) guestLimit(memoryBytes uint64) (soft, hard uint64) {
	soft = min(uint64(h)/4, max(memoryBytes/memoryPerFile, minFilesForMemory), maxGuestFiles)
	soft = 1 << (bits.Len64(soft) - 1)
	return soft, soft + soft/2
}

// normalLimit is the sentry's soft limit while the guest is not short of descriptors.
func (h hostFiles) normalLimit() uint64 { return uint64(h - h/8) }

// softLimit gives the guest half of the remaining descriptors each time, so that a command can
// still start after others have used all that they could. The last 64th is reserved for the
// driver's calls.
func (h hostFiles) softLimit(open uint64) uint64 {
	ceiling := uint64(h - h/64)
	return max(h.normalLimit(), (min(open, ceiling)+ceiling)/2)
}

// descriptorTable is the table of a sentry's host descriptors. Its limit is changed
// only under the sandbox's lock.
type descriptorTable struct{ sentry outlive.Process }

func (t descriptorTable) dir() string { return fmt.Sprintf("/proc/%d/fd", t.sentry.PID) }

func (t descriptorTable) limits() (soft uint64, hard hostFiles, err error) {
	var limit unix.Rlimit
	err = unix.Prlimit(t.sentry.PID, unix.RLIMIT_NOFILE, nil, &limit)
	return limit.Cur, hostFiles(limit.Max), os.NewSyscallError("read the sandbox's limit on descriptors", err)
}

func (t descriptorTable) setLimit(choose func(hostFiles) uint64) error {
	if err := t.sentry.Check(); err != nil {
		return err
	}
	_, hard, err := t.limits()
	if err != nil {
		return err
	}
	err = unix.Prlimit(t.sentry.PID, unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: choose(hard), Max: uint64(hard)}, nil)
	return os.NewSyscallError("set the sandbox's limit on descriptors", err)
}

// count returns how many descriptors are open. It may return 0 if that is under half the limit.
func (t descriptorTable) count(hard hostFiles) uint64 {
	// Since Linux 6.2 the directory's size is the count.
	if info, err := os.Stat(t.dir()); err == nil && info.Size() > 0 {
		return uint64(info.Size())
	}
	// Listing is slow, so first check a high number: the kernel always allocates the lowest free
	// one.
	if _, err := os.Lstat(fmt.Sprintf("%s/%d", t.dir(), hard/2)); err != nil {
		return 0
	}
	entries, _ := os.ReadDir(t.dir())
	return uint64(len(entries))
}

// rebalance adjusts the soft limit to the number of open descriptors.
func (t descriptorTable) rebalance() error {
	return t.setLimit(func(hard hostFiles) uint64 { return hard.softLimit(t.count(hard)) })
}

// withReserve runs a step that needs descriptors in the sentry, however many the guest holds.
func (t descriptorTable) withReserve(step func() error) error {
	if err := t.setLimit(func(hard hostFiles) uint64 { return uint64(hard) }); err != nil {
		return err
	}
	err := step()
	// If this fails, watchDescriptors repeats it.
	_ = t.rebalance()
	return err
}

// descriptorPoll checks all sandboxes in one wake-up.
var descriptorPoll = outlive.Poller{Every: 200 * time.Millisecond}

// watchDescriptors rebalances until ctx ends. It does not raise the limit while the guest is still
// opening files, so that a runaway process fails before it uses up the reserve too.
func (s sandbox) watchDescriptors(ctx context.Context, table descriptorTable) {
	// Holding the directory open makes the usual check one system call, with no path to look up.
	dir, _ := os.Open(table.dir()) // Without it, every check is a full one.
	defer dir.Close()
	var before uint64
	var balanced bool
	due := func() bool {
		if info, err := dir.Stat(); balanced && err == nil && info.Size() > 0 && uint64(info.Size()) == before {
			return false
		}
		soft, hard, err := table.limits()
		if err != nil {
			return false
		}
		open := table.count(hard)
		growing := open > before
		before, balanced = open, soft == hard.softLimit(open)
		return !balanced && (!growing || open+nearlyFull > soft || soft == uint64(hard))
	}
	for descriptorPoll.Until(ctx, due) == nil {
		if held, err := s.lock(ctx); err == nil {
			_ = table.rebalance() // The next check tries again.
			held.release()
		}
	}
}

// reserveAtStartup sets aside the driver's descriptors as soon as runsc has started the sentry. A
// restored guest runs before runsc returns, and could otherwise use them.
func (s sandbox) reserveAtStartup(ctx context.Context) {
	_ = outlive.Until(ctx, func() (bool, error) {
		sentry, err := s.sentry()
		if err == nil {
			err = descriptorTable{sentry}.setLimit(func(hard hostFiles) uint64 { return hard.softLimit(uint64(hard)) })
		}
		return err == nil, nil
	})
}
