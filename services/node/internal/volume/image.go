package volume

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/coppice/coppice/internal/record"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
)

// The disk file is alone in its directory, so that the directory can be a subvolume.
const diskDir, diskFile = "disk", "disk.ext4"

// RuntimeDir is the name of the directory that Image.Runtime returns.
const RuntimeDir = "runtime"

// Image is the directory of a template, a base or a snapshot.
type Image string

// Disk is the image's ext4 file.
func (i Image) Disk() string { return filepath.Join(string(i), diskDir, diskFile) }

// DiskUsage returns the space that the disk takes, and when it was last written. Both are zero if it is missing.
func (i Image) DiskUsage() (bytes uint64, modified time.Time) {
	const blockSize = 512
	var stat syscall.Stat_t
	_ = syscall.Stat(i.Disk(), &stat)
	return uint64(stat.Blocks) * blockSize, time.Unix(stat.Mtim.Unix())
}

// Memory is the directory of the driver's checkpoint, in an image that has one.
func (i Image) Memory() string { return filepath.Join(string(i), "memory") }

// Runtime is the directory of the runtime build that saved the image's memory.
func (i Image) Runtime() string { return filepath.Join(string(i), RuntimeDir) }

func (i Image) infoPath() string { return filepath.Join(string(i), "snapshot.pb") }

// Exists reports whether the image exists. An image that exists is complete.
func (i Image) Exists() bool {
	_, err := os.Stat(string(i))
	return err == nil
}

// Info reads a snapshot's description.
func (i Image) Info() (*nodev1.SnapshotInfo, error) {
	data, err := os.ReadFile(i.infoPath())
	if err != nil {
		return nil, err
	}
	info := &nodev1.SnapshotInfo{}
	return info, record.Unmarshal(data, info)
}

// WriteInfo writes the description of a staged snapshot.
func (i Image) WriteInfo(info *nodev1.SnapshotInfo) error {
	data, err := record.Marshal(info)
	if err != nil {
		return err
	}
	return os.WriteFile(i.infoPath(), data, 0o640)
}

// Build calls fill to write an image in a staging directory, then syncs the directory and
// renames it to target. The node's group may write to the staging directory.
func (v *Volume) Build(target Image, fill func(staged Image) error) error {
	return v.build(func(staged Image) (Image, error) { return target, fill(staged) })
}

func (v *Volume) build(fill func(staged Image) (target Image, err error)) error {
	return v.WithStagingDir(func(staged Image) error {
		target, err := fill(staged)
		if err != nil || target.Exists() {
			return err
		}
		return Commit(string(staged), string(target))
	})
}

// Commit syncs a directory, and renames it to target.
func Commit(staged, target string) error {
	// Concurrent syncs share one write of btrfs's log.
	var syncs errgroup.Group
	err := filepath.WalkDir(staged, func(path string, _ fs.DirEntry, err error) error {
		syncs.Go(func() error { return Sync(path) })
		return err
	})
	if err := errors.Join(err, syncs.Wait()); err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(target), 0o750); err != nil {
		return err
	}
	if err := os.Rename(staged, target); err != nil {
		return err
	}
	return Sync(filepath.Dir(target))
}

// Remove removes an image atomically, if it exists, and frees its space.
func (v *Volume) Remove(image Image) error {
	return v.WithStagingDir(func(trash Image) error {
		if err := os.Rename(string(image), filepath.Join(string(trash), "image")); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return nil
	})
}

// Sync calls fsync on a file or a directory.
func Sync(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), file.Close())
}
