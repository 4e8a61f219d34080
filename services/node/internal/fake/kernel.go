package fake

import (
	"context"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/coppice/coppice/internal/cgroup"
)

const cgroupKind = "control group"

// filesystem implements volume.Filesystem with plain directories and copies.
type filesystem struct{ *service }

func (filesystem) CreateSubvolume(dir string) error { return os.Mkdir(dir, 0o700) }

func (f filesystem) SnapshotSubvolume(source, target string) error {
	if err := f.enter(context.Background(), SnapshotSubvolume); err != nil {
		return err
	}
	// The lock makes the copy atomic, as a snapshot is.
	return locked(f.Machine, func() error { return os.CopyFS(target, os.DirFS(source)) })
}

func (f filesystem) DeleteSubvolume(string) error {
	return f.enter(context.Background(), DeleteSubvolume)
}

func (f filesystem) Reflink(source, target *os.File) error {
	if err := f.enter(context.Background(), Reflink); err != nil {
		return err
	}
	_, err := io.Copy(target, source)
	return err
}

func (f filesystem) Usage() (size, used, free uint64, err error) {
	free = locked(f.Machine, func() uint64 { return f.free })
	return VolumeSize, VolumeSize - free, free, nil
}

func (filesystem) Reclaim() error { return nil }

// cgroups implements sandbox.Cgroups.
type cgroups struct{ *service }

func (c cgroups) Create(id string, _ cgroup.Limits) ([]string, error) {
	c.setHeld(cgroupKind, id, true)
	return nil, c.enter(context.Background(), CreateCgroup)
}

func (c cgroups) Remove(id string) error {
	c.setHeld(cgroupKind, id, false)
	return nil
}

func (c cgroups) List() ([]string, error) { return c.heldIDs(cgroupKind), nil }

// member returns a copy of the guest in a control group.
func (c cgroups) member(id string) (Guest, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if g := c.guestLocked(id); g != nil && c.held[cgroupKind][id] {
		return *g, nil
	}
	return Guest{}, fmt.Errorf("no control group %s", id)
}

func (c cgroups) CPUTime(id string) (time.Duration, error) {
	g, err := c.member(id)
	return g.cpuTime, err
}

func (c cgroups) DirtyBytes(id string) uint64 {
	g, _ := c.member(id)
	return g.dirtyBytes
}

func (c cgroups) OutOfMemory(id string) bool {
	g, _ := c.member(id)
	return g.outOfMemory
}
