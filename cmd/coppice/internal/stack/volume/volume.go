// Package volume provides the btrfs that a node needs: a directory where the data
// directory is on btrfs, and a filesystem in a sparse file elsewhere.
package volume

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/docker/go-units"
	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/cmd/coppice/internal/stack/mounts"
)

const (
	// MinSize has room for the base template and a few sessions.
	MinSize = 2 * units.GiB
	// releaseTime is how long the kernel gets to free an unmounted loop device.
	releaseTime = 5 * time.Second
)

// Volume is the btrfs of the stack in DataDir.
type Volume struct {
	DataDir    string
	Mountpoint string
}

func (v Volume) file() string { return filepath.Join(v.DataDir, "volume.btrfs") }
func (v Volume) dir() string  { return filepath.Join(v.DataDir, "volume") }

// Exists reports whether the volume has been made.
func (v Volume) Exists() bool { return exists(v.file()) || exists(v.dir()) }

// Mount creates the volume if necessary, and mounts it unless it is mounted. A volume in a
// file grows to size. If size is zero, a new one gets 80% of the free space.
func (v Volume) Mount(size int64) error {
	var host unix.Statfs_t
	if err := unix.Statfs(v.DataDir, &host); err != nil {
		return err
	}
	isNew := !exists(v.file())
	if isNew && host.Type == unix.BTRFS_SUPER_MAGIC {
		return v.bindDir()
	}
	if isNew {
		if exists(v.dir()) {
			return fmt.Errorf("%s was made on btrfs and is no longer on it: move the data directory back", v.dir())
		}
		if size == 0 {
			// If the host's disk filled up first, btrfs would see I/O errors and turn read-only.
			size = int64(host.Bavail) * host.Bsize / 10 * 8
		}
		if err := v.format(size); err != nil {
			return err
		}
	}
	if !mounts.At(v.Mountpoint) {
		if err := v.mountFile(); err != nil {
			return err
		}
	}
	if isNew {
		return v.makeRoomForMetadata()
	}
	return v.grow(size)
}

// makeRoomForMetadata moves the metadata from the 8 MiB chunk that mkfs allocates to a chunk of
// full size. btrfs frees a spare chunk while it is empty, so without this, data could take all
// the remaining space, and creating files would fail even after that data was deleted.
func (v Volume) makeRoomForMetadata() error {
	return run("btrfs", "balance", "start", "-m", v.Mountpoint)
}

func (v Volume) bindDir() error {
	if mounts.At(v.Mountpoint) {
		return nil
	}
	if err := os.MkdirAll(v.dir(), 0o700); err != nil {
		return err
	}
	return mounts.Bind(v.dir(), v.Mountpoint)
}

func (v Volume) format(size int64) error {
	draft := v.file() + ".new"
	defer os.Remove(draft)
	if err := os.WriteFile(draft, nil, 0o600); err != nil {
		return err
	}
	if err := os.Truncate(draft, size); err != nil {
		return err
	}
	if err := run("mkfs.btrfs", "--quiet", "--metadata", "single", "--label", "coppice", draft); err != nil {
		return err
	}
	return os.Rename(draft, v.file())
}

func (v Volume) mountFile() error {
	if err := os.MkdirAll(v.Mountpoint, 0o700); err != nil {
		return err
	}
	// mount reuses a loop device that still has the file, and frees it on unmount.
	if err := run("mount", "-t", "btrfs", "-o", "loop,noatime,discard=async", v.file(), v.Mountpoint); err != nil {
		return err
	}
	// Direct I/O keeps the host from caching every page a second time. A
	// filesystem that refuses it works without.
	_ = run("losetup", "--direct-io=on", v.device())
	return nil
}

// Grow enlarges a mounted volume in a file.
func (v Volume) Grow(size int64) error {
	info, err := os.Stat(v.file())
	switch {
	case err != nil:
		return fmt.Errorf("the volume is a directory on the btrfs of %s: grow that, as with `btrfs filesystem resize`", v.DataDir)
	case size < info.Size():
		return fmt.Errorf("the volume holds %s already, and never shrinks", units.BytesSize(float64(info.Size())))
	case !mounts.At(v.Mountpoint):
		return errors.New("the stack is down: pass --volume-size to `coppice up`")
	}
	return v.grow(size)
}

// grow also completes an earlier resize that was interrupted.
func (v Volume) grow(size int64) error {
	info, err := os.Stat(v.file())
	if err != nil || size < info.Size() {
		return err
	}
	if err := os.Truncate(v.file(), size); err != nil {
		return err
	}
	if err := run("losetup", "--set-capacity", v.device()); err != nil {
		return err
	}
	return run("btrfs", "filesystem", "resize", "max", v.Mountpoint)
}

// Release unmounts the volume and waits for its loop device to go.
func (v Volume) Release() error {
	if v.device() != "" && mounts.At(v.Mountpoint) {
		// Unmounting would drop the discards still queued, and the host would not
		// get that space back. Nothing else depends on these.
		_ = run("btrfs", "filesystem", "sync", v.Mountpoint)
		_ = run("fstrim", v.Mountpoint)
	}
	if err := mounts.RemoveTree(v.Mountpoint); err != nil {
		return err
	}
	for deadline := time.Now().Add(releaseTime); v.device() != "" && time.Now().Before(deadline); {
		time.Sleep(20 * time.Millisecond)
	}
	return nil
}

// device is the loop device that has the file, if any.
func (v Volume) device() string {
	name, _ := exec.Command("losetup", "--noheadings", "--output", "NAME", "--associated", v.file()).Output()
	return strings.TrimSpace(string(name))
}

func run(name string, args ...string) error {
	if output, err := exec.Command(name, args...).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %s", name, err, bytes.TrimSpace(output))
	}
	return nil
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return !errors.Is(err, fs.ErrNotExist)
}
