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

// The sentry holds two host descriptors for each file that the guest has open, and
// one or two for each that is mapped, watched or cached. It has no limit on their
// total, and its control socket stops accepting for good the first time that it
// finds none free. So the driver keeps the sentry's soft limit below its hard one,
// and hands out the difference itself.
const (
	// maxHostFiles is Linux's default for fs.nr_open.
	maxHostFiles = 1 << 20
	// maxGuestFiles bounds a process's soft limit on any host.
	maxGuestFiles = 1 << 16
	// memoryPerFile bounds it by the session's memory, since the sentry's record of
	// each open file comes out of the headroom that the host leaves.
	memoryPerFile = 128 << 10
	// minFilesForMemory is what the least headroom has room for.
	minFilesForMemory = 8192

	descriptorCheckInterval = 200 * time.Millisecond
	// nearlyFull is too few free descriptors to start a command with.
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

// usualLimit is the sentry's soft limit while the guest is not short of descriptors.
func (h hostFiles) usualLimit() uint64 { return uint64(h - h/8) }

// softLimit offers the guest half of what is left each time, so that a command can
// still start after others have taken all that they could. The last 64th is only
// for the driver's calls.
func (h hostFiles) softLimit(open uint64) uint64 {
	most := uint64(h - h/64)
	return max(h.usualLimit(), (min(open, most)+most)/2)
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

// count returns how many descriptors are open. It may say 0 for less than half the limit.
func (t descriptorTable) count(hard hostFiles) uint64 {
	// Since Linux 6.2 the directory's size is the count.
	if info, err := os.Stat(t.dir()); err == nil && info.Size() > 0 {
		return uint64(info.Size())
	}
	// Listing is slow. The kernel gives out the lowest free number.
	if _, err := os.Lstat(fmt.Sprintf("%s/%d", t.dir(), hard/2)); err != nil {
		return 0
	}
	entries, _ := os.ReadDir(t.dir())
	return uint64(len(entries))
}

// rebalance sets the soft limit to suit what is open now.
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

// watchDescriptors rebalances until ctx ends. It leaves the limit alone while the
// guest is still opening files, so that what is doing so fails before it has taken
// the reserve too.
func (s sandbox) watchDescriptors(ctx context.Context, table descriptorTable) {
	var before uint64
	for {
		select {
		case <-ctx.Done():
			return
		// All sandboxes are checked in one wake-up.
		case <-time.After(time.Until(time.Now().Truncate(descriptorCheckInterval).Add(descriptorCheckInterval))):
		}
		soft, hard, err := table.limits()
		if err != nil {
			continue
		}
		open := table.count(hard)
		due := open <= before || open+nearlyFull > soft || soft == uint64(hard)
		if before = open; !due || soft == hard.softLimit(open) {
			continue
		}
		if held, err := s.lock(ctx); err == nil {
			_ = table.rebalance() // The next check tries again.
			held.release()
		}
	}
}

// reserveAtBirth holds back the driver's share as soon as runsc has made the sentry.
// A restored guest runs before runsc returns, and could otherwise take it.
func (s sandbox) reserveAtBirth(ctx context.Context) {
	_ = outlive.Until(ctx, func() (bool, error) {
		sentry, err := s.sentry()
		if err == nil {
			err = descriptorTable{sentry}.setLimit(func(hard hostFiles) uint64 { return hard.softLimit(uint64(hard)) })
		}
		return err == nil, nil
	})
}
