package stack

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/coppice/coppice/internal/record"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
)

// Sandbox is a sandbox as the host shows it, whatever the services believe.
type Sandbox struct {
	ID string
	// SessionID is empty for a sandbox that belongs to no session, as in the warm pool.
	SessionID string
	// Running says that it is meant to run, as far as its node knows.
	Running bool
	// PIDs are the host's processes in its control group.
	PIDs []int
}

// Volume is a path on the node's volume, which is there while the stack is up.
func (s *Stack) Volume(path ...string) string {
	return filepath.Join(s.Config.Node.VolumeDir, filepath.Join(path...))
}

// Sandboxes lists the sandboxes that have a disk or a process.
func (s *Stack) Sandboxes() ([]Sandbox, error) {
	disks, err := os.ReadDir(s.Volume("sandboxes"))
	if err != nil {
		return nil, err
	}
	pids := map[string][]int{}
	for _, disk := range disks {
		pids[disk.Name()] = nil
	}
	for p := range processes() {
		if _, rest, found := strings.Cut(p.read("cgroup"), "/"+s.Config.Node.Cgroup+"/"); found {
			id := rest[:strings.IndexAny(rest, "/\n")]
			pids[id] = append(pids[id], p.pid)
		}
	}
	var all []Sandbox
	for id := range pids {
		var owner recordv1.Sandbox
		data, err := os.ReadFile(s.Volume("sandboxes", id, "sandbox.pb"))
		if len(data) > 0 {
			err = record.Unmarshal(data, &owner)
		}
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		all = append(all, Sandbox{
			ID: id, SessionID: owner.GetSandbox().GetRef().GetSessionId(), PIDs: pids[id],
			Running: owner.GetSandbox().GetState() == nodev1.SandboxState_SANDBOX_STATE_RUNNING,
		})
	}
	return all, nil
}

// SandboxesOf lists a session's sandboxes, or for "" those that belong to no session.
func (s *Stack) SandboxesOf(sessionID string) ([]Sandbox, error) {
	all, err := s.Sandboxes()
	return slices.DeleteFunc(all, func(one Sandbox) bool { return one.SessionID != sessionID }), err
}

// Leftovers describes every process, mount, namespace, loop device and control
// group that this stack has on the host. Other stacks may run beside it.
func (s *Stack) Leftovers() ([]string, error) {
	marks := []string{s.DataDir}
	var left []string
	if group := s.Config.Node.Cgroup; group != "" {
		runtimeDir := filepath.Dir(s.Config.Node.RunDir)
		marks = append(marks, runtimeDir, "/"+group)
		for kind, patterns := range map[string][]string{
			"directory":     {runtimeDir},
			"control group": {"/sys/fs/cgroup/" + group, "/sys/fs/cgroup/*/" + group},
		} {
			for _, pattern := range patterns {
				paths, _ := filepath.Glob(pattern)
				for _, path := range paths {
					left = append(left, kind+" "+path)
				}
			}
		}
	}
	marked := func(text string) bool {
		return slices.ContainsFunc(marks, func(mark string) bool { return strings.Contains(text, mark) })
	}

	for p := range processes() {
		if line := p.read("cmdline"); s.seen[p] || marked(line) || marked(p.read("cgroup")) {
			left = append(left, fmt.Sprintf("process %d: %.200s", p.pid, line))
		}
	}
	// A namespace that no process is in lives on only as a mount.
	mounts, err := s.wrap(context.Background(), "cat", "/proc/self/mountinfo").Output()
	if err != nil {
		return nil, err
	}
	for mount := range strings.Lines(string(mounts)) {
		kind := "mount "
		if strings.Contains(mount, " - nsfs ") {
			kind = "namespace "
		}
		if marked(mount) {
			left = append(left, kind+strings.Fields(mount)[4])
		}
	}
	loops, _ := filepath.Glob("/sys/block/loop*/loop/backing_file")
	for _, loop := range loops {
		if file, _ := os.ReadFile(loop); marked(string(file)) {
			left = append(left, "loop device on "+strings.TrimSpace(string(file)))
		}
	}
	slices.Sort(left)
	return left, nil
}
