// Package volume lays out a node's btrfs volume:
//
//	templates/DIGEST/            a template's disk
//	bases/KEY/                   a template, booted at one size
//	snapshots/SESSION/SNAPSHOT/  a snapshot
//	sandboxes/ID/                a sandbox's record and its live disk
//	copies/SESSION.SNAPSHOT      an empty file for each snapshot that is also in object storage
//	ticks/                       an empty file for each tick that no scheduler has acknowledged
//	runtimes/                    the builds of gVisor or Firecracker that are in use
//	drivers/NAME/                an isolation driver's state
//	lost/ID/                     a sandbox whose record was damaged, for the operator to remove
//	id                           a link whose target names the volume
//	layout                       a link whose target is the version of this layout
//	staging/                     images that are still being written
//
// The first three are images: directories that never change, and that appear by
// a rename once they are synced. The node's group may read them. A sandbox's disk/ is
// always a subvolume, and so is the disk/ of an image that is a btrfs snapshot of it.
package volume

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
)

const layout = "1"

// Volume is the directory that holds a node's templates, snapshots and live disks.
type Volume struct {
	// ID is random. It changes if the volume is recreated, and so has lost its snapshots.
	ID string

	root    string
	fs      Filesystem
	reserve uint64
	// stagingInUse has the names of the staging directories that are in use.
	stagingInUse sync.Map
}

// Open prepares the volume at root, and removes incomplete images. reserve is the free space
// below which CheckFreeSpace fails.
func Open(root string, filesystem Filesystem, reserve uint64) (*Volume, error) {
	v := &Volume{root: root, fs: filesystem, reserve: reserve}
	if err := v.checkLayout(); err != nil {
		return nil, err
	}
	if err := v.sweepStaging(); err != nil {
		return nil, err
	}
	for name, mode := range map[string]fs.FileMode{
		"templates": 0o750, "snapshots": 0o750, "staging": 0o750, "runtimes": 0o750,
		"bases": 0o700, "sandboxes": 0o700, "drivers": 0o700, "copies": 0o700, "lost": 0o700, "ticks": 0o700,
	} {
		if err := errors.Join(os.MkdirAll(v.path(name), mode), os.Chown(v.path(name), -1, os.Getegid())); err != nil {
			return nil, err
		}
	}
	return v, v.loadID()
}

// checkLayout must run first, because the node removes files that it does not recognise.
func (v *Volume) checkLayout() error {
	found, err := os.Readlink(v.path("layout"))
	if errors.Is(err, fs.ErrNotExist) {
		return os.Symlink(layout, v.path("layout"))
	}
	if err == nil && found != layout {
		err = fmt.Errorf("the volume %s has layout %.20q, and this Coppice reads %s: upgrade Coppice", v.root, found, layout)
	}
	return err
}

func (v *Volume) loadID() (err error) {
	if v.ID, err = os.Readlink(v.path("id")); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	// The link becomes durable when the first snapshot that refers to it is synced.
	v.ID = rand.Text()
	return os.Symlink(v.ID, v.path("id"))
}

func (v *Volume) path(names ...string) string {
	return filepath.Join(v.root, filepath.Join(names...))
}

// Template is a template's image.
func (v *Volume) Template(digest string) Image { return Image(v.path("templates", digest)) }

// Templates lists the digests of the templates.
func (v *Volume) Templates() ([]string, error) {
	list, err := names(v.path("templates"))
	return slices.DeleteFunc(list, func(name string) bool { return strings.HasPrefix(name, ".") }), err
}

// Base is a booted template's image.
func (v *Volume) Base(key string) Image { return Image(v.path("bases", key)) }

// Bases lists the keys of the booted templates.
func (v *Volume) Bases() ([]string, error) { return names(v.path("bases")) }

// Snapshot is a snapshot's image. With an empty id it is the directory of all the session's snapshots.
func (v *Volume) Snapshot(sessionID, id string) Image {
	return Image(v.path("snapshots", sessionID, id))
}

// SnapshotsOf lists the ids of a session's snapshots.
func (v *Volume) SnapshotsOf(sessionID string) ([]string, error) {
	return names(v.path("snapshots", sessionID))
}

// TicksDir is the outbox of package autosnapshot.
func (v *Volume) TicksDir() string { return v.path("ticks") }

// RuntimesDir is the directory that package runtimes manages.
func (v *Volume) RuntimesDir() string { return v.path("runtimes") }

// DriverDir is an isolation driver's state directory.
func (v *Volume) DriverDir(name string) string { return v.path("drivers", name) }

// Sandboxes lists the ids of the sandboxes that have a directory.
func (v *Volume) Sandboxes() ([]string, error) { return names(v.path("sandboxes")) }

// Sandbox is a sandbox's directory, which holds its live disk in the same layout as an image.
func (v *Volume) Sandbox(id string) Image { return Image(v.path("sandboxes", id)) }

// SandboxRecord is the path of a sandbox's record.
func (v *Volume) SandboxRecord(id string) string { return v.path("sandboxes", id, "sandbox.pb") }

// CreateSandbox makes a sandbox's directory, with a clone of from's disk.
func (v *Volume) CreateSandbox(id string, from Image) error {
	if err := os.Mkdir(v.path("sandboxes", id), 0o700); err != nil {
		return err
	}
	if err := v.fs.CreateSubvolume(v.path("sandboxes", id, diskDir)); err != nil {
		return err
	}
	return v.CloneDisk(from, v.Sandbox(id))
}

// RemoveSandbox removes a sandbox's directory, if it exists. It removes the record first,
// so that a sandbox is never adopted without its disk.
func (v *Volume) RemoveSandbox(id string) error {
	return errors.Join(os.RemoveAll(v.SandboxRecord(id)), v.removeTree(v.path("sandboxes", id)))
}

// Quarantine moves a sandbox's directory to lost/, where only the operator removes it.
func (v *Volume) Quarantine(id string) (Image, error) {
	return Image(v.path("lost", id)), os.Rename(v.path("sandboxes", id), v.path("lost", id))
}

func names(dir string) ([]string, error) {
	entries, err := os.ReadDir(dir)
	list := make([]string, len(entries))
	for i, entry := range entries {
		list[i] = entry.Name()
	}
	return list, err
}
