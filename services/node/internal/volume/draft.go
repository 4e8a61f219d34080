package volume

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
)

// Draft gives a sandbox the parts of a full snapshot as soon as they are written, under paths that
// outlast the snapshot's rename. They are not synced yet, so nothing else may rely on them. Adding
// to a nil Draft does nothing.
type Draft struct {
	// Image has a disk once AwaitDisk has returned, and memory once AwaitMemory has.
	Image
	// DiskID is the disk's id, once AwaitDisk has returned.
	DiskID string

	disk               *os.File
	remove             func()
	hasDisk, hasMemory chan struct{}
}

// NewDraft returns an empty draft.
func (v *Volume) NewDraft() (*Draft, error) {
	dir, remove, err := v.newStagingDir()
	return &Draft{Image: dir, remove: remove, hasDisk: make(chan struct{}), hasMemory: make(chan struct{})}, err
}

// Close removes the draft. The snapshot is not affected.
func (d *Draft) Close() {
	d.remove()
	_ = d.disk.Close() // It may be nil.
}

// AddDisk adds the disk of a staged snapshot. A hard link cannot leave a subvolume, so the draft
// refers to an open descriptor, and only this process can read its disk.
func (d *Draft) AddDisk(staged Image, id string) (err error) {
	if d == nil {
		return nil
	}
	if d.disk, err = os.Open(filepath.Dir(staged.Disk())); err != nil {
		return err
	}
	if err := os.Symlink(fmt.Sprintf("/proc/self/fd/%d", d.disk.Fd()), filepath.Dir(d.Disk())); err != nil {
		return err
	}
	d.DiskID = id
	close(d.hasDisk)
	return nil
}

// AddMemory adds a staged snapshot's memory, which must match the draft's disk.
func (d *Draft) AddMemory(staged Image) error {
	if d == nil {
		return nil
	}
	err := eachFile(staged.Memory(), d.Memory(), func(source, target string) error {
		if err := os.MkdirAll(filepath.Dir(target), 0o750); err != nil {
			return err
		}
		return os.Link(source, target)
	})
	if err == nil {
		close(d.hasMemory)
	}
	return err
}

// Complete reports whether the draft has both its parts.
func (d *Draft) Complete() bool { return happened(d.hasDisk) && happened(d.hasMemory) }

func happened(event <-chan struct{}) bool {
	select {
	case <-event:
		return true
	default:
		return false
	}
}

// AwaitDisk waits for AddDisk.
func (d *Draft) AwaitDisk(ctx context.Context) error { return await(ctx, d.hasDisk) }

// AwaitMemory waits for AddMemory.
func (d *Draft) AwaitMemory(ctx context.Context) error { return await(ctx, d.hasMemory) }

func await(ctx context.Context, event <-chan struct{}) error {
	select {
	case <-event:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
