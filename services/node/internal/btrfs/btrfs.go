// Package btrfs implements volume.Filesystem. It is the only part of the node that needs cgo.
package btrfs

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/containerd/btrfs/v2"
	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// Filesystem is a mounted btrfs filesystem.
type Filesystem struct {
	dir string
	// backingDir is the directory of the loop file that holds the filesystem, if there is one.
	backingDir string
	// allocationDir is the directory in sysfs with the filesystem's data allocation counters.
	allocationDir string
}

// Open returns the filesystem that holds dir. It fails if that is not btrfs.
func Open(dir string) (*Filesystem, error) {
	var stat unix.Statfs_t
	if err := unix.Statfs(dir, &stat); err != nil {
		return nil, fmt.Errorf("node.volume_dir %q: %w", dir, err)
	}
	if stat.Type != unix.BTRFS_SUPER_MAGIC {
		return nil, fmt.Errorf("node.volume_dir %q is not on btrfs", dir)
	}
	f := &Filesystem{dir: dir}
	return f, f.inspectDevice()
}

// inspectDevice sets backingDir and allocationDir.
func (f *Filesystem) inspectDevice() error {
	dir, err := filepath.EvalSymlinks(f.dir)
	if err != nil {
		return err
	}
	mounts, err := mountinfo.GetMounts(mountinfo.ParentsFilter(dir + "/"))
	if err != nil {
		return err
	}
	var nearest mountinfo.Info
	for _, mount := range mounts {
		if mount.FSType == "btrfs" && len(mount.Mountpoint) >= len(nearest.Mountpoint) {
			nearest = *mount
		}
	}
	resolved, _ := filepath.EvalSymlinks(nearest.Source)
	device := filepath.Base(cmp.Or(resolved, nearest.Source))
	if found, _ := filepath.Glob(filepath.Join("/sys/fs/btrfs/*/devices", device)); len(found) > 0 {
		f.allocationDir = filepath.Join(found[0], "..", "..", "allocation", "data")
	}
	if file, err := os.ReadFile(filepath.Join("/sys/block", device, "loop", "backing_file")); err == nil {
		f.backingDir = filepath.Dir(strings.TrimSuffix(string(file), "\n"))
	}
	return nil
}

// CreateSubvolume implements volume.Filesystem.
func (*Filesystem) CreateSubvolume(dir string) error { return btrfs.SubvolCreate(dir) }

// SnapshotSubvolume implements volume.Filesystem.
func (*Filesystem) SnapshotSubvolume(source, target string) error {
	return btrfs.SubvolSnapshot(target, source, false)
}

// DeleteSubvolume implements volume.Filesystem.
func (*Filesystem) DeleteSubvolume(dir string) error {
	if btrfs.IsSubvolume(dir) != nil {
		return nil //nolint:nilerr // It is a plain directory.
	}
	return btrfs.SubvolDelete(dir)
}

// Reflink implements volume.Filesystem.
func (*Filesystem) Reflink(source, target *os.File) error {
	return os.NewSyscallError("reflink", unix.IoctlFileClone(int(target.Fd()), int(source.Fd())))
}

// Usage implements volume.Filesystem. For a sparse loop file, free is limited to the free
// space of the filesystem that holds the file.
func (f *Filesystem) Usage() (size, used, free uint64, err error) {
	var stat unix.Statfs_t
	if err := unix.Statfs(f.dir, &stat); err != nil {
		return 0, 0, 0, err
	}
	block := uint64(stat.Bsize)
	size, used, free = stat.Blocks*block, (stat.Blocks-stat.Bfree)*block, stat.Bavail*block
	if f.backingDir != "" && unix.Statfs(f.backingDir, &stat) == nil {
		free = min(free, stat.Bavail*uint64(stat.Bsize))
	}
	return size, used, free - min(free, f.reservedBytes()), nil
}

// reservedBytes is the space that btrfs has reserved for writes that are still in memory.
// statfs counts it as free, and it can be gigabytes.
func (f *Filesystem) reservedBytes() (total uint64) {
	for _, name := range []string{"bytes_may_use", "bytes_reserved"} {
		text, _ := os.ReadFile(filepath.Join(f.allocationDir, name))
		count, _ := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64)
		total += count
	}
	return total
}

// Reclaim implements volume.Filesystem.
func (f *Filesystem) Reclaim() error {
	const ioctlSync = 0x9408 // BTRFS_IOC_SYNC. Unlike syncfs, it wakes btrfs's cleaner thread.
	dir, err := os.Open(f.dir)
	if err != nil {
		return err
	}
	defer dir.Close()
	return os.NewSyscallError("sync the volume", unix.IoctlSetInt(int(dir.Fd()), ioctlSync, 0))
}
