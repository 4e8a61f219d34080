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
)

const (
	// removeTimeout allows for killed processes that have much memory to free.
	removeTimeout = time.Minute
	removePoll    = 2 * time.Millisecond
)

// Group is one sandbox's control group in each hierarchy.
type Group struct {
	hierarchies []hierarchy
}

// Dirs returns the group's directory in each hierarchy.
func (g *Group) Dirs() []string {
	dirs := make([]string, len(g.hierarchies))
	for i, h := range g.hierarchies {
		dirs[i] = h.dir
	}
	return dirs
}

// OutOfMemory reports whether the kernel has killed a process in the group for
// want of memory.
func (g *Group) OutOfMemory() bool {
	for _, h := range g.hierarchies {
		if !h.has("memory") {
			continue
		}
		name := "memory.oom_control"
		if h.unified {
			name = "memory.events"
		}
		counters, _ := os.ReadFile(filepath.Join(h.dir, name))
		for line := range strings.Lines(string(counters)) {
			if count, ok := strings.CutPrefix(line, "oom_kill "); ok {
				return strings.TrimSpace(count) != "0"
			}
		}
	}
	return false
}

// DirtyBytes is how much the group's processes have written that is only in the page cache.
func (g *Group) DirtyBytes() (count uint64) {
	for _, h := range g.hierarchies {
		text, _ := os.ReadFile(filepath.Join(h.dir, "memory.stat"))
		for line := range strings.Lines(string(text)) {
			name, value, _ := strings.Cut(strings.TrimSpace(line), " ")
			// Version 2 has the prefix.
			if name = strings.TrimPrefix(name, "file_"); name == "dirty" || name == "writeback" {
				part, _ := strconv.ParseUint(value, 10, 64)
				count += part
			}
		}
	}
	return count
}

// CPUTime is the processor time that the group's processes have used so far.
func (g *Group) CPUTime() (time.Duration, error) {
	for _, h := range g.hierarchies {
		name, format, unit := "cpuacct.usage", "%d", time.Nanosecond
		if h.unified {
			// It is there even without the controller.
			name, format, unit = "cpu.stat", "usage_usec %d", time.Microsecond
		} else if !h.cpuacct {
			continue
		}
		var count time.Duration
		text, err := os.ReadFile(filepath.Join(h.dir, name))
		if err == nil {
			_, err = fmt.Sscanf(string(text), format, &count)
		}
		return count * unit, err
	}
	return 0, errors.New("no control group counts processor time: mount cpuacct or version 2")
}

// Remove kills the group's processes, waits until they have ended, and removes
// it. A group that is missing or half made is fine.
func (g *Group) Remove() error {
	deadline := time.Now().Add(removeTimeout)
	for _, h := range g.hierarchies {
		for {
			err := syscall.Rmdir(h.dir)
			if err == nil || errors.Is(err, fs.ErrNotExist) {
				break
			}
			if !errors.Is(err, syscall.EBUSY) || time.Now().After(deadline) {
				return fmt.Errorf("remove the control group %s: %w", h.dir, err)
			}
			g.kill()
			time.Sleep(removePoll)
		}
	}
	return nil
}

// kill makes one attempt. Whether it worked shows when the group is removed.
func (g *Group) kill() {
	for _, h := range g.hierarchies {
		if h.unified {
			// Since Linux 5.14 this also catches processes that are forking.
			_ = write(h.dir, "cgroup.kill", "1")
		}
		members, _ := os.ReadFile(filepath.Join(h.dir, "cgroup.procs"))
		for member := range strings.FieldsSeq(string(members)) {
			// A process of another PID namespace is listed as 0, which would mean us.
			if pid, _ := strconv.Atoi(member); pid > 0 {
				_ = syscall.Kill(pid, syscall.SIGKILL)
			}
		}
	}
}
