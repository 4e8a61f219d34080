package main

import (
	"context"
	"path/filepath"
	"regexp"

	"github.com/gofrs/flock"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/isolation/outlive"
)

// The files of a sandbox's directory. A checkpoint has the last three.
const (
	lockFile    = "lock"
	cgroupsFile = "cgroups.json"
	diskFile    = "disk.json"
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

// lock is held for each change, since a call may overlap one that was given up on.
func (s sandbox) lock(ctx context.Context) (*flock.Flock, error) {
	lock := flock.New(s.path(lockFile))
	return lock, outlive.Until(ctx, lock.TryLock)
}

// kill returns when the sandbox has no process.
func (s sandbox) kill(ctx context.Context) error {
	var cgroups []string
	if found, err := outlive.Load(s.path(cgroupsFile), &cgroups); !found || err != nil {
		return err
	}
	return outlive.KillGroup(ctx, cgroups[0])
}
