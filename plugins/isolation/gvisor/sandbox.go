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

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// The files of a sandbox's directory, which is also runsc's bundle and root.
const (
	lockFile    = "lock"
	cgroupsFile = "cgroups.json"
	loopFile    = "loop.json"
	shapeFile   = "shape.json"
	specFile    = "config.json"
	pidFile     = "pid"
	pauseFile   = "pause"
	panicFile   = "panic.log"
	meminfoFile = "meminfo"
	guestFile   = "guest"
	rootDir     = "root"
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
	return sandbox{id: id, dir: filepath.Join(d.sandboxes, id)}, nil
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

// lock is held for each change to a sandbox. A runsc command inherits it, so if
// the plugin is killed, the repeated call waits for that command to finish.
type lock struct{ file *os.File }

func (s sandbox) lock(ctx context.Context) (lock, error) {
	file, err := os.OpenFile(s.path(lockFile), os.O_CREATE|os.O_RDONLY, 0o600)
	if err != nil {
		return lock{}, err
	}
	err = until(ctx, func() (bool, error) {
		err := unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB)
		if errors.Is(err, unix.EWOULDBLOCK) {
			return false, nil
		}
		return true, err
	})
	if err != nil {
		_ = file.Close()
	}
	return lock{file}, err
}

func (l lock) release() {
	_ = unix.Flock(int(l.file.Fd()), unix.LOCK_UN)
	_ = l.file.Close()
}

// stop returns when the sandbox has no process and has let go of its disk.
func (s sandbox) stop(ctx context.Context) error {
	if err := s.kill(ctx); err != nil {
		return err
	}
	return s.awaitDiskRelease(ctx)
}

// kill finds processes by their control group, the one list that is complete at
// every instant of a launch.
func (s sandbox) kill(ctx context.Context) error {
	var cgroups []string
	if found, err := s.load(cgroupsFile, &cgroups); !found {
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
