package volume

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
)

// Filesystem is what a volume needs beyond ordinary file operations. Package btrfs implements it.
type Filesystem interface {
	CreateSubvolume(dir string) error
	// SnapshotSubvolume creates target as a writable snapshot of source.
	SnapshotSubvolume(source, target string) error
	// DeleteSubvolume deletes dir if it is a subvolume, and otherwise does nothing.
	DeleteSubvolume(dir string) error
	// Reflink atomically makes target a copy of source that shares its blocks.
	Reflink(source, target *os.File) error
	// Usage measures the filesystem, in bytes.
	Usage() (size, used, free uint64, err error)
	// Reclaim starts freeing the space of deleted subvolumes.
	Reclaim() error
}

// CloneDisk reflinks the disk of one image into another. The kernel locks the disk meanwhile,
// so the clone is a point-in-time copy even if the disk is being written.
func (v *Volume) CloneDisk(from, to Image) error { return v.reflink(from.Disk(), to.Disk()) }

// CloneMemory reflinks the driver's checkpoint from one image into another.
func (v *Volume) CloneMemory(from, to Image) error { return v.reflinkAll(from.Memory(), to.Memory()) }

// CloneRuntime reflinks the runtime build from one image into another.
func (v *Volume) CloneRuntime(from, to Image) error {
	return v.reflinkAll(from.Runtime(), to.Runtime())
}

// SnapshotDisk copies a sandbox's disk, at a cost that does not grow with its number of
// extents as CloneDisk's does. If the disk is being written, the copy is what a power cut
// would leave: it has all synced writes, and may have some others.
func (v *Volume) SnapshotDisk(from, to Image) error {
	return v.fs.SnapshotSubvolume(filepath.Dir(from.Disk()), filepath.Dir(to.Disk()))
}

// RemoveDisk removes the disk of a staged image.
func (v *Volume) RemoveDisk(staged Image) error { return v.removeTree(filepath.Dir(staged.Disk())) }

func (v *Volume) reflinkAll(source, target string) error { return eachFile(source, target, v.reflink) }

// eachFile calls clone with each file under source, and the same name under target.
func eachFile(source, target string, clone func(source, target string) error) error {
	return fs.WalkDir(os.DirFS(source), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		return clone(filepath.Join(source, name), filepath.Join(target, name))
	})
}

func (v *Volume) reflink(source, target string) error {
	from, err := os.Open(source)
	if err != nil {
		return err
	}
	defer from.Close()
	to, err := create(target)
	if err != nil {
		return err
	}
	return errors.Join(v.fs.Reflink(from, to), to.Close())
}

func create(path string) (*os.File, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o750); err != nil {
		return nil, err
	}
	return os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o640)
}

// removeTree is os.RemoveAll, except that it deletes subvolumes whole, which lets the kernel
// free their contents in the background.
func (v *Volume) removeTree(dir string) error {
	err := filepath.WalkDir(dir, func(path string, entry fs.DirEntry, _ error) error {
		if entry == nil || !entry.IsDir() || entry.Name() != diskDir {
			return nil
		}
		return cmp.Or(v.fs.DeleteSubvolume(path), fs.SkipDir)
	})
	return errors.Join(err, os.RemoveAll(dir))
}
