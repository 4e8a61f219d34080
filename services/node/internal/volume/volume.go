// Package volume lays out a node's btrfs volume:
//
//	templates/DIGEST/            a template's disk
//	bases/KEY/                   a template, booted at one size
//	snapshots/SESSION/SNAPSHOT/  a snapshot
//	sandboxes/ID/                a subvolume with a sandbox's live disk
//	drivers/NAME/                an isolation driver's state
//	staging/                     images that are not whole yet
//
// The first three are images: directories that never change, and that appear by
// a rename once they are synced. The node's group may read them.
package volume

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/containerd/btrfs/v2"
	"golang.org/x/sys/unix"
)

// Volume is a directory on btrfs.
type Volume struct {
	root    string
	minFree uint64
	// backing is the directory of the loop file that holds the volume, if any.
	backing string
	// allocation is the directory in sysfs that accounts for its data.
	allocation string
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
	if err := v.inspectDevice(); err != nil {
		return nil, err
	}
	if err := os.RemoveAll(v.path("staging")); err != nil {
		return nil, err
	}
	for name, mode := range map[string]fs.FileMode{
		"templates": 0o750, "snapshots": 0o750, "staging": 0o750,
		"bases": 0o700, "sandboxes": 0o700, "drivers": 0o700,
	} {
		if err := errors.Join(os.MkdirAll(v.path(name), mode), os.Chown(v.path(name), -1, os.Getegid())); err != nil {
			return nil, err
		}
	}
	return v, nil
}

func (v *Volume) path(names ...string) string {
	return filepath.Join(v.root, filepath.Join(names...))
}

// Template is a template's image.
func (v *Volume) Template(digest string) Image { return Image(v.path("templates", digest)) }

// Base is a booted template's image.
func (v *Volume) Base(key string) Image { return Image(v.path("bases", key)) }

// Bases lists the keys of the booted templates.
func (v *Volume) Bases() ([]string, error) { return names(v.path("bases")) }

// Snapshot is a snapshot's image. Without an id it stands for all the session's.
func (v *Volume) Snapshot(sessionID, id string) Image {
	return Image(v.path("snapshots", sessionID, id))
}

// DriverDir is an isolation driver's state directory.
func (v *Volume) DriverDir(name string) string { return v.path("drivers", name) }

// Sandboxes lists the ids of the sandboxes that have a subvolume.
func (v *Volume) Sandboxes() ([]string, error) { return names(v.path("sandboxes")) }

// SandboxDisk is a sandbox's live disk.
func (v *Volume) SandboxDisk(id string) string { return v.path("sandboxes", id, diskFile) }

// SandboxRecord is the file that says whose a sandbox is.
func (v *Volume) SandboxRecord(id string) string { return v.path("sandboxes", id, "sandbox.pb") }

// CreateSandbox makes a sandbox's subvolume, with a clone of from's disk.
func (v *Volume) CreateSandbox(id string, from Image) error {
	if err := btrfs.SubvolCreate(v.path("sandboxes", id)); err != nil {
		return err
	}
	return Clone(from.Disk(), v.SandboxDisk(id))
}

// RemoveSandbox removes a sandbox's subvolume, if it is there.
func (v *Volume) RemoveSandbox(id string) error {
	dir := v.path("sandboxes", id)
	if _, err := os.Stat(dir); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return btrfs.SubvolDelete(dir)
}

func names(dir string) ([]string, error) {
	entries, err := os.ReadDir(dir)
	list := make([]string, len(entries))
	for i, entry := range entries {
		list[i] = entry.Name()
	}
	return list, err
}
