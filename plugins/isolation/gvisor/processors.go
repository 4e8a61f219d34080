package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/plugins/isolation/outlive"
)

// gateTimeout bounds the wait for a runsc that never reaches its gate.
const gateTimeout = 30 * time.Second

// withOneProcessor wraps the start of a runsc that boots a guest with one processor. runsc takes the
// guest's count from the quota, but makes it at least two unless it may itself run on only one. It
// checks that as it starts, so it gets all processors back while it waits at the gate. A checkpoint
// keeps the count.
func withOneProcessor(cmd *exec.Cmd, held gate, start func() error) func() error {
	return func() error {
		var all unix.CPUSet
		if err := unix.SchedGetaffinity(0, &all); err != nil {
			return os.NewSyscallError("sched_getaffinity", err)
		}
		if err := unix.SchedSetaffinity(0, anyOne(all)); err != nil {
			return os.NewSyscallError("sched_setaffinity", err)
		}
		if err := errors.Join(start(), unix.SchedSetaffinity(0, &all)); err != nil {
			return err
		}
		ctx, cancel := context.WithTimeout(context.Background(), gateTimeout)
		defer cancel()
		if err := outlive.Until(ctx, held.reached); err != nil {
			return fmt.Errorf("wait for runsc to read its spec: %w", err)
		}
		return outlive.Until(ctx, func() (bool, error) { return setAffinity(cmd.Process.Pid, all) })
	}
}

// anyOne picks at random, so that boots side by side do not share a processor.
func anyOne(all unix.CPUSet) *unix.CPUSet {
	var one unix.CPUSet
	for cpu, skip := 0, rand.IntN(all.Count()); one.Count() == 0; cpu++ {
		if !all.IsSet(cpu) {
			continue
		}
		if skip--; skip < 0 {
			one.Set(cpu)
		}
	}
	return &one
}

// setAffinity sets that of all a process's threads. It reports whether they all had it already,
// since one that did not may have started another meanwhile.
func setAffinity(pid int, wanted unix.CPUSet) (had bool, _ error) {
	threads, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
	had = true
	for _, thread := range threads {
		var current unix.CPUSet
		if id, _ := strconv.Atoi(thread.Name()); unix.SchedGetaffinity(id, &current) == nil && current.Count() == 1 && wanted.Count() > 1 {
			had, _ = false, unix.SchedSetaffinity(id, &wanted) // The thread may have ended.
		}
	}
	return had, err
}
