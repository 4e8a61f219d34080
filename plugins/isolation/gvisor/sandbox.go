package main

import (
	"context"
	"errors"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/plugins/isolation"
	"github.com/coppice/coppice/plugins/isolation/outlive"
)

// The files of a sandbox's directory, which is also runsc's bundle and root.
const (
	lockFile     = "lock"
	cgroupsFile  = "cgroups.json"
	loopFile     = "loop.json"
	markFile     = "mark.json"
	barriersFile = "barriers.json"
	releaseFile  = "release.json"
	runtimeFile  = "runtime.json"
	infoFile     = "shape.json"
	specFile     = "config.json"
	pidFile      = "pid"
	createdFile  = "created.pid"
	logFile      = "runsc.log"
	pauseFile    = "pause"
	panicFile    = "panic.log"
	meminfoFile  = "meminfo"
	guestFile    = "guest"
	imageLink    = "image"
	procDir      = "proc"
	rootDir      = "root"
)

type sandbox struct {
	id  string
	dir string
}

func (d *driver) sandbox(id string) (sandbox, error) {
	if err := isolation.CheckSandboxID(id); err != nil {
		return sandbox{}, err
	}
	return sandbox{id: id, dir: filepath.Join(d.sandboxes, id)}, nil
}

func (s sandbox) path(name string) string { return filepath.Join(s.dir, name) }

// sentry returns the process that runsc's pid file names, or outlive.ErrEnded.
func (s sandbox) sentry() (outlive.Process, error) {
	var pid int
	if _, err := outlive.Load(s.path(pidFile), &pid); err != nil {
		return outlive.Process{}, err
	}
	return outlive.Find(pid)
}

// lock is held for each change to a sandbox. A runsc command inherits it, so if
// the plugin is killed, the repeated call waits for that command to finish.
type lock struct{ file *os.File }

func (s sandbox) lock(ctx context.Context) (lock, error) {
	file, err := os.OpenFile(s.path(lockFile), os.O_CREATE|os.O_RDONLY, 0o600)
	if err != nil {
		return lock{}, err
	}
	err = outlive.Until(ctx, func() (bool, error) {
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

// stop kills the sandbox's processes, and waits until its disk is released.
func (s sandbox) stop(ctx context.Context) error {
	if err := s.kill(ctx); err != nil {
		return err
	}
	return s.awaitDiskRelease(ctx)
}

// kill kills the sandbox's processes, and waits until they are gone.
func (s sandbox) kill(ctx context.Context) error {
	var cgroups []string
	if found, err := outlive.Load(s.path(cgroupsFile), &cgroups); !found || err != nil {
		return err
	}
	return outlive.KillGroup(ctx, cgroups[0])
}
