package main

import (
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/gofrs/flock"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// The files of a sandbox's directory. A checkpoint has the last three.
const (
	lockFile    = "lock"
	cgroupsFile = "cgroups.json"
	// processFile is written before the guest first runs.
	processFile = "process.json"
	initrdFile  = "initrd"
	// baseFile is the memory that was restored, until the first checkpoint.
	baseFile = "base"
	// staleFile says that memoryFile may lack pages that are no longer marked dirty.
	staleFile  = "stale"
	shapeFile  = "shape.json"
	stateFile  = "state"
	memoryFile = "memory"
)

var validID = regexp.MustCompile(`^[a-z0-9]{20}$`)

type sandbox struct {
	id  string
	dir string
}

func (d *driver) sandbox(id string) (sandbox, error) {
	if !validID.MatchString(id) {
		return sandbox{}, status.Errorf(codes.InvalidArgument, "the sandbox id %.40q is not 20 lower-case letters and digits", id)
	}
	return sandbox{id: id, dir: filepath.Join(d.stateDir, "sandboxes", id)}, nil
}

func (s sandbox) path(name string) string { return filepath.Join(s.dir, name) }

// save writes a file whole or not at all. It does not sync, since no sandbox
// outlives its host.
func (s sandbox) save(name string, value any) error {
	content, err := json.Marshal(value)
	if err != nil {
		return err
	}
	draft := s.path(name + ".new")
	if err := os.WriteFile(draft, content, 0o600); err != nil {
		return err
	}
	return os.Rename(draft, s.path(name))
}

// load reports whether the file was there. A host that lost power may have left
// it empty, which counts as missing.
func (s sandbox) load(name string, value any) (bool, error) {
	content, err := os.ReadFile(s.path(name))
	if errors.Is(err, fs.ErrNotExist) || (err == nil && len(content) == 0) {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	return true, json.Unmarshal(content, value)
}

// lock is held for each change, since a call may overlap one that was given up on.
func (s sandbox) lock(ctx context.Context) (*flock.Flock, error) {
	lock := flock.New(s.path(lockFile))
	return lock, until(ctx, lock.TryLock)
}

// kill finds processes by their control group, the one list that is complete at
// every instant of a launch. It returns when there are none.
func (s sandbox) kill(ctx context.Context) error {
	var cgroups []string
	if found, err := s.load(cgroupsFile, &cgroups); !found || err != nil {
		return err
	}
	return until(ctx, func() (bool, error) {
		members, err := os.ReadFile(filepath.Join(cgroups[0], "cgroup.procs"))
		if errors.Is(err, fs.ErrNotExist) {
			return true, nil
		}
		empty := true
		for member := range strings.FieldsSeq(string(members)) {
			// The plugin is listed while its launching thread is in the group.
			if pid, _ := strconv.Atoi(member); pid > 0 && pid != os.Getpid() {
				_ = unix.Kill(pid, unix.SIGKILL)
				empty = false
			}
		}
		return empty, err
	})
}

// until polls for what the kernel gives no notice of.
func until(ctx context.Context, done func() (bool, error)) error {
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
