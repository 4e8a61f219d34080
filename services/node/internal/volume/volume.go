// Package volume lays out a node's btrfs volume:
//
//	templates/DIGEST/            a template's disk
//	bases/KEY/                   a template, booted at one size
//	snapshots/SESSION/SNAPSHOT/  a snapshot
//	sandboxes/ID/                a sandbox's record and its live disk
//	copies/SESSION.SNAPSHOT      an empty file for each snapshot that storage has too
//	runtimes/                    the builds of gVisor or Firecracker that are in use
//	drivers/NAME/                an isolation driver's state
//	lost/ID/                     a sandbox whose record was damaged, for the operator to remove
//	id                           a link whose target names the volume
//	layout                       a link whose target is the version of all this
//	staging/                     images that are not whole yet
//
// The first three are images: directories that never change, and that appear by
// a rename once they are synced. The node's group may read them. Their disk/ is a
// subvolume if it was taken of a sandbox's, which always is one.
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

	"github.com/containerd/btrfs/v2"
	"golang.org/x/sys/unix"
)

const layout = "1"

// Volume is a directory on btrfs.
type Volume struct {
	// ID is random, and tells a volume that was made anew from the one before.
	ID string

	root    string
	minFree uint64
	// backing is the directory of the loop file that holds the volume, if any.
	backing string
	// allocation is the directory in sysfs that accounts for its data.
	allocation string
	// lent has the names of the staging directories that are in use.
	lent sync.Map
}

// Open prepares the volume at root, and discards what was not whole.
func Open(root string, minFree uint64) (*Volume, error) {
	var stat unix.Statfs_t
	if err := unix.Statfs(root, &stat); err != nil {
		return nil, fmt.Errorf("node.volume_dir %q: %w", root, err)
	}
	if stat.Type != unix.BTRFS_SUPER_MAGIC {
		return nil, fmt.Errorf("node.volume_dir %q is not on btrfs", root)
	}
	v := &Volume{root: root, minFree: minFree}
	if err := v.checkLayout(); err != nil {
		return nil, err
	}
	if err := v.inspectDevice(); err != nil {
		return nil, err
	}
	if err := v.sweepStaging(); err != nil {
		return nil, err
	}
	for name, mode := range map[string]fs.FileMode{
		"templates": 0o750, "snapshots": 0o750, "staging": 0o750, "runtimes": 0o750,
		"bases": 0o700, "sandboxes": 0o700, "drivers": 0o700, "copies": 0o700, "lost": 0o700,
	} {
		if err := errors.Join(os.MkdirAll(v.path(name), mode), os.Chown(v.path(name), -1, os.Getegid())); err != nil {
			return nil, err
		}
	}
	return v, v.identify()
}

// checkLayout comes first, since a node removes what it does not understand.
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

func (v *Volume) identify() (err error) {
	if v.ID, err = os.Readlink(v.path("id")); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	// The sync of the first snapshot that names it makes it last.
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

// Snapshot is a snapshot's image. Without an id it stands for all the session's.
func (v *Volume) Snapshot(sessionID, id string) Image {
	return Image(v.path("snapshots", sessionID, id))
}

// SnapshotsOf lists the ids of a session's snapshots.
func (v *Volume) SnapshotsOf(sessionID string) ([]string, error) {
	return names(v.path("snapshots", sessionID))
}

// RuntimesDir is for package runtimes.
func (v *Volume) RuntimesDir() string { return v.path("runtimes") }

// DriverDir is an isolation driver's state directory.
func (v *Volume) DriverDir(name string) string { return v.path("drivers", name) }

// Sandboxes lists the ids of the sandboxes that have a directory.
func (v *Volume) Sandboxes() ([]string, error) { return names(v.path("sandboxes")) }

// Sandbox has a sandbox's live disk where an image has its own.
func (v *Volume) Sandbox(id string) Image { return Image(v.path("sandboxes", id)) }

// SandboxRecord is the file that says whose a sandbox is.
func (v *Volume) SandboxRecord(id string) string { return v.path("sandboxes", id, "sandbox.pb") }

// CreateSandbox makes a sandbox's directory, with a clone of from's disk.
func (v *Volume) CreateSandbox(id string, from Image) error {
	if err := os.Mkdir(v.path("sandboxes", id), 0o700); err != nil {
		return err
	}
	if err := btrfs.SubvolCreate(v.path("sandboxes", id, diskDir)); err != nil {
		return err
	}
	return from.CloneDisk(v.Sandbox(id))
}

// RemoveSandbox removes a sandbox's directory, if it is there. The record goes
// first, so that none is ever adopted without its disk.
func (v *Volume) RemoveSandbox(id string) error {
	return errors.Join(os.RemoveAll(v.SandboxRecord(id)), removeTree(v.path("sandboxes", id)))
}

// SetAside moves a sandbox's directory to where nothing removes it.
func (v *Volume) SetAside(id string) (Image, error) {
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
