package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/containerd/cgroups/v3/cgroup1"
	"github.com/containerd/cgroups/v3/cgroup1/stats"
	"github.com/containerd/cgroups/v3/cgroup2"
)

const (
	// removeTimeout allows for killed processes that have much memory to free.
	removeTimeout = time.Minute
	removePoll    = 2 * time.Millisecond
)

// group returns a group's place in each hierarchy. The group need not exist.
func (t *Tree) group(id string) (group []hierarchy) {
	if checkName(id) != nil {
		// No such group can exist, and its path might lead to another group.
		return nil
	}
	for _, h := range t.hierarchies {
		h.dir = filepath.Join(h.dir, id)
		group = append(group, h)
	}
	return group
}

// Create makes a group, or sets the limits of an existing one. It returns the group's
// directory in each hierarchy.
func (t *Tree) Create(id string, limits Limits) (dirs []string, err error) {
	if err := checkName(id); err != nil {
		return nil, err
	}
	if limits.CPUs == 0 || limits.MemoryBytes == 0 || limits.Processes == 0 {
		return nil, fmt.Errorf("control group %s: every limit must be above zero, but they are %+v", id, limits)
	}
	for _, h := range t.group(id) {
		if err := os.MkdirAll(h.dir, 0o755); err != nil {
			return nil, err
		}
		if err := h.setLimits(limits); err != nil {
			return nil, fmt.Errorf("set the limits %+v: %w", limits, err)
		}
		dirs = append(dirs, h.dir)
	}
	return dirs, nil
}

// OutOfMemory reports whether the kernel's OOM killer has killed a process in the group.
func (t *Tree) OutOfMemory(id string) bool {
	_, kills := t.memoryStats(id)
	return kills > 0
}

// DirtyBytes is how much the group's processes have written that is still only in the page cache.
func (t *Tree) DirtyBytes(id string) uint64 {
	dirty, _ := t.memoryStats(id)
	return dirty
}

// memoryStats returns zero for a counter that cannot be read.
func (t *Tree) memoryStats(id string) (dirtyBytes, oomKills uint64) {
	for _, h := range t.group(id) {
		if !h.has("memory") {
			continue
		}
		if h.unified {
			m, _ := h.v2().StatFiltered(cgroup2.StatMemory | cgroup2.StatMemoryEvents)
			return m.GetMemory().GetFileDirty() + m.GetMemory().GetFileWriteback(), m.GetMemoryEvents().GetOomKill()
		}
		var m stats.Metrics
		// Skip the usage counters. They are not needed, and newer kernels lack some of them.
		_ = cgroup1.NewMemory(h.dir, cgroup1.IgnoreModules("", "memsw", "kmem", "kmem.tcp")).Stat(v1Self, &m)
		return m.GetMemory().GetDirty() + m.GetMemory().GetWriteback(), m.GetMemoryOomControl().GetOomKill()
	}
	return 0, 0
}

// Remove kills the group's processes, waits until they have ended, and removes
// it. A missing or partly created group is not an error.
func (t *Tree) Remove(id string) error {
	deadline := time.Now().Add(removeTimeout)
	defer t.closeCPUCounter(id)
	for _, h := range t.group(id) {
		for {
			err := syscall.Rmdir(h.dir)
			if err == nil || errors.Is(err, fs.ErrNotExist) {
				break
			}
			if !errors.Is(err, syscall.EBUSY) || time.Now().After(deadline) {
				return fmt.Errorf("remove the control group %s: %w", h.dir, err)
			}
			t.kill(id)
			time.Sleep(removePoll)
		}
	}
	return nil
}

// kill signals the group's processes once. Remove repeats it until the group is empty.
func (t *Tree) kill(id string) {
	for _, h := range t.group(id) {
		if h.unified {
			// Since Linux 5.14 this also catches processes that are forking.
			_ = os.WriteFile(filepath.Join(h.dir, "cgroup.kill"), []byte("1"), 0)
		}
		members, _ := os.ReadFile(filepath.Join(h.dir, "cgroup.procs"))
		for member := range strings.FieldsSeq(string(members)) {
			// A process of another PID namespace is listed as 0, and kill(0) signals our own process group.
			if pid, _ := strconv.Atoi(member); pid > 0 {
				_ = syscall.Kill(pid, syscall.SIGKILL)
			}
		}
	}
}
