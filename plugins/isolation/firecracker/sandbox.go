package main

import (
	"context"
	"path/filepath"

	"github.com/gofrs/flock"

	"github.com/coppice/coppice/plugins/isolation"
	"github.com/coppice/coppice/plugins/isolation/outlive"
)

// The files of a sandbox's directory. A checkpoint has the last four.
const (
	lockFile    = "lock"
	cgroupsFile = "cgroups.json"
	diskFile    = "disk.json"
	// processFile is written before the guest first runs.
	processFile = "process.json"
	initrdFile  = "initrd"
	// baseFile is the memory that was restored. It exists until the first checkpoint.
	baseFile = "base"
	// staleFile marks that memoryFile may lack pages that are no longer marked dirty.
	staleFile  = "stale"
	infoFile   = "shape.json"
	stateFile  = "state"
	memoryFile = "memory"
	// workingSetFile is missing from a sandbox that has booted, and from those of earlier releases.
	workingSetFile = "working-set"
)

type sandbox struct {
	id  string
	dir string
}

func (d *driver) sandbox(id string) (sandbox, error) {
	if err := isolation.CheckSandboxID(id); err != nil {
		return sandbox{}, err
	}
	return sandbox{id: id, dir: filepath.Join(d.stateDir, "sandboxes", id)}, nil
}

func (s sandbox) path(name string) string { return filepath.Join(s.dir, name) }

// lock must be held for each change, since a call may overlap one that its caller has abandoned.
func (s sandbox) lock(ctx context.Context) (*flock.Flock, error) {
	lock := flock.New(s.path(lockFile))
	return lock, outlive.Until(ctx, lock.TryLock)
}

// kill kills the sandbox's processes, and waits until they are gone.
func (s sandbox) kill(ctx context.Context) error {
	var cgroups []string
	if found, err := outlive.Load(s.path(cgroupsFile), &cgroups); !found || err != nil {
		return err
	}
	return outlive.KillGroup(ctx, cgroups[0])
}
