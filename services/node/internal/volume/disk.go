package volume

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"

	"github.com/containerd/btrfs/v2"
	"github.com/docker/go-units"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// CloneDisk gives target a reflink of the disk. The kernel locks the disk meanwhile,
// so the clone holds one instant even of one that is being written.
func (i Image) CloneDisk(target Image) error { return reflink(i.Disk(), target.Disk()) }

// CloneMemory gives target reflinks of the driver's checkpoint.
func (i Image) CloneMemory(target Image) error { return reflinkAll(i.Memory(), target.Memory()) }

// CloneRuntime gives target reflinks of the runtime build.
func (i Image) CloneRuntime(target Image) error { return reflinkAll(i.Runtime(), target.Runtime()) }

func reflinkAll(source, target string) error {
	return fs.WalkDir(os.DirFS(source), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		return reflink(filepath.Join(source, name), filepath.Join(target, name))
	})
}

func reflink(source, target string) error {
	from, err := os.Open(source)
	if err != nil {
		return err
	}
	defer from.Close()
	to, err := create(target)
	if err != nil {
		return err
	}
	err = os.NewSyscallError("reflink", unix.IoctlFileClone(int(to.Fd()), int(from.Fd())))
	return errors.Join(err, to.Close())
}

// SnapshotDisk is CloneDisk for a sandbox's disk, at a cost that does not grow with
// its extents. Of the writes made meanwhile, target has those that were synced and
// any of the others, as after a power cut.
func (i Image) SnapshotDisk(target Image) error {
	return btrfs.SubvolSnapshot(filepath.Dir(target.Disk()), filepath.Dir(i.Disk()), false)
}

func create(path string) (*os.File, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o750); err != nil {
		return nil, err
	}
	return os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o640)
}

// removeTree is os.RemoveAll, but leaves the emptying of subvolumes to the kernel.
func removeTree(dir string) error {
	err := filepath.WalkDir(dir, func(path string, entry fs.DirEntry, _ error) error {
		if entry == nil || entry.Name() != diskDir || btrfs.IsSubvolume(path) != nil {
			return nil //nolint:nilerr // It is a plain directory.
		}
		if err := btrfs.SubvolDelete(path); err != nil {
			return err
		}
		return fs.SkipDir
	})
	return errors.Join(err, os.RemoveAll(dir))
}

// Format makes a disk of a size that holds a tree, laid out as the base template's is.
func (i Image) Format(ctx context.Context, tree string, size uint64) error {
	disk, err := create(i.Disk())
	if err != nil {
		return err
	}
	if err := errors.Join(disk.Truncate(int64(size)), disk.Close()); err != nil {
		return err
	}
	args := []string{"-q", "-F", "-T", "default", "-b", "4096", "-m", "1", "-L", "coppice", "-E", "lazy_journal_init", "-d", tree}
	if size >= units.GiB {
		args = append(args, "-J", "size=64")
	}
	output, err := e2fsprogs(ctx, "mkfs.ext4", append(args, i.Disk())...)
	if bytes.Contains(output, []byte("Could not allocate")) {
		return status.Errorf(codes.InvalidArgument, "the image does not fit on a disk of %s: ask for a larger one", units.BytesSize(float64(size)))
	}
	if err != nil {
		return fmt.Errorf("mkfs.ext4: %w: %.500s", err, output)
	}
	return nil
}

// Enlarge makes the disk's file at least size bytes large, and reports whether it was not.
func (i Image) Enlarge(size uint64) (bool, error) {
	stat, err := os.Stat(i.Disk())
	if err != nil || uint64(stat.Size()) >= size {
		return false, err
	}
	return true, os.Truncate(i.Disk(), int64(size))
}

// Resize makes the filesystem, and its file, size bytes large. It must not be
// mounted, nor have been written by a guest's kernel.
func (i Image) Resize(ctx context.Context, size uint64) error {
	stat, err := os.Stat(i.Disk())
	if err != nil {
		return err
	}
	if _, err := i.Enlarge(size); err != nil {
		return err
	}
	// This replays the journal of a snapshot. Exit code 1 says that it had to.
	if output, err := e2fsprogs(ctx, "e2fsck", "-p", i.Disk()); err != nil && !exitedWith(err, 1) {
		return fmt.Errorf("e2fsck: %w: %s", err, output)
	}
	shrink, args := size < uint64(stat.Size()), []string{i.Disk(), strconv.FormatUint(size/units.KiB, 10) + "K"}
	if !shrink {
		// Otherwise it wants every file checked first.
		args = append([]string{"-f"}, args...)
	}
	// After shrinking, resize2fs cuts the file too.
	output, err := e2fsprogs(ctx, "resize2fs", args...)
	if err != nil && shrink && ctx.Err() == nil {
		return status.Errorf(codes.InvalidArgument, "the template does not fit on a disk of %s: ask for more, such as %s",
			units.BytesSize(float64(size)), units.BytesSize(float64(stat.Size())))
	}
	if err != nil {
		return fmt.Errorf("resize2fs: %w: %s", err, output)
	}
	return nil
}

func exitedWith(err error, code int) bool {
	exit, ok := errors.AsType[*exec.ExitError](err)
	return ok && exit.ExitCode() == code
}

// e2fsprogs runs one of those programs. They are in sbin, which not every PATH has.
func e2fsprogs(ctx context.Context, name string, args ...string) ([]byte, error) {
	path, err := exec.LookPath(name)
	if err != nil {
		path = filepath.Join("/sbin", name)
	}
	return exec.CommandContext(ctx, path, args...).CombinedOutput()
}
