// Package cgroup puts each command in its own control group (version 2). Descendants stay in it
// through setsid, double forks and sudo. The daemon has a separate group, so the limits on commands
// never affect it.
package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"strconv"
	"strings"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

const (
	mountPoint = "/sys/fs/cgroup"
	// Containers is the parent of Docker's groups. It is among the commands', so that their limit on
	// processes covers it.
	Containers = "/commands/containers"
)

// Group is a control group.
type Group struct{ dir string }

// Commands is the parent of all commands' groups.
type Commands struct {
	Group
	count atomic.Uint64
}

// Mount sets up the hierarchy and moves the daemon into it.
func Mount() (*Commands, error) {
	err := unix.Mount("cgroup2", mountPoint, "cgroup2", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, "")
	if err != nil && !errors.Is(err, unix.EBUSY) {
		return nil, fmt.Errorf("cannot mount cgroup2 on %s (runsc needs the flag --in-sandbox-cgroup=v2): %w", mountPoint, err)
	}
	root, daemon, commands := Group{mountPoint}, Group{mountPoint + "/daemon"}, Group{mountPoint + "/commands"}
	return &Commands{Group: commands}, errors.Join(
		os.Mkdir(daemon.dir, 0o755),
		daemon.write("cgroup.procs", strconv.Itoa(os.Getpid())),
		// With the cpu controller, all commands together get the same weight as the daemon.
		root.write("cgroup.subtree_control", "+cpu +memory +pids"),
		os.Mkdir(commands.dir, 0o755),
		commands.write("cgroup.subtree_control", "+memory"),
	)
}

// LimitProcesses bounds the processes and threads of all commands. Zero is no limit.
func (c *Commands) LimitProcesses(limit uint32) error {
	if limit == 0 {
		return c.write("pids.max", "max")
	}
	return c.write("pids.max", strconv.Itoa(int(limit)))
}

// New makes a group for one command, and opens it for starting a process in it. If the kernel has an
// out-of-memory killer, that will end the whole command and not one of its processes.
func (c *Commands) New(kernelKills bool) (_ Group, fd int, err error) {
	g := Group{path.Join(c.dir, strconv.FormatUint(c.count.Add(1), 10))}
	if err := os.Mkdir(g.dir, 0o755); err != nil {
		return Group{}, 0, err
	}
	if kernelKills {
		err = g.write("memory.oom.group", "1")
	}
	if err == nil {
		fd, err = unix.Open(g.dir, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	}
	if err != nil {
		g.Remove()
	}
	return g, fd, err
}

// ContainerGroups returns a group for each container, and one for all steps of builds.
func ContainerGroups() (groups []Group) {
	entries, _ := os.ReadDir(mountPoint + Containers)
	for _, entry := range entries {
		if entry.IsDir() {
			groups = append(groups, Group{path.Join(mountPoint, Containers, entry.Name())})
		}
	}
	return groups
}

// Name returns the last part of the group's path.
func (g Group) Name() string { return path.Base(g.dir) }

// Signal signals every process in the group. A process cannot escape SIGKILL by forking.
func (g Group) Signal(signal unix.Signal) error {
	if signal == unix.SIGKILL {
		return ignoreRemoved(g.write("cgroup.kill", "1"))
	}
	return g.SignalSome(signal, func(int) bool { return true })
}

// SignalSome signals the processes in the group for which chosen returns true.
func (g Group) SignalSome(signal unix.Signal, chosen func(pid int) bool) error {
	pids, err := g.read("cgroup.procs")
	for field := range strings.FieldsSeq(pids) {
		if pid, _ := strconv.Atoi(field); pid > 1 && chosen(pid) {
			_ = unix.Kill(pid, signal) // It may have just exited.
		}
	}
	return ignoreRemoved(err)
}

// Processes returns the ids of the group's processes.
func (g Group) Processes() (pids []int) {
	list, _ := g.read("cgroup.procs")
	for field := range strings.FieldsSeq(list) {
		pid, _ := strconv.Atoi(field)
		pids = append(pids, pid)
	}
	return pids
}

// Busy reports whether a process in the group is running or waiting for the disk.
func (g Group) Busy() bool {
	for _, pid := range g.Processes() {
		status, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/status")
		if text := string(status); strings.Contains(text, "\nState:\tR") || strings.Contains(text, "\nState:\tD") {
			return true
		}
	}
	return false
}

// Memory returns the bytes that are charged to the group.
func (g Group) Memory() uint64 {
	text, _ := g.read("memory.current")
	bytes, _ := strconv.ParseUint(strings.TrimSpace(text), 10, 64)
	return bytes
}

// KilledForMemory reports whether the kernel's out-of-memory killer has killed a process in the
// group.
func (g Group) KilledForMemory() bool {
	events, err := g.read("memory.events")
	return err == nil && !strings.Contains(events, "\noom_kill 0\n")
}

// Empty reports whether all the group's processes have ended.
func (g Group) Empty() bool {
	events, _ := g.read("cgroup.events")
	return !strings.Contains(events, "populated 1")
}

// Remove removes the group unless it has processes, and reports whether it is gone.
func (g Group) Remove() bool { return ignoreRemoved(unix.Rmdir(g.dir)) == nil }

func ignoreRemoved(err error) error {
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENODEV) {
		return nil
	}
	return err
}

func (g Group) read(name string) (string, error) {
	data, err := os.ReadFile(path.Join(g.dir, name))
	return string(data), err
}

func (g Group) write(name, value string) error {
	name = path.Join(g.dir, name)
	fd, err := unix.Open(name, unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err == nil {
		_, err = unix.Write(fd, []byte(value))
		_ = unix.Close(fd)
	}
	if err != nil {
		return &fs.PathError{Op: "write", Path: name, Err: err}
	}
	return nil
}
