package main

import (
	"errors"
	"math"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/isolation/outlive"
)

// flushDisk writes the filesystem's caches to the image, and returns the disk's mark.
func (s sandbox) flushDisk(keepOrder bool) (uint64, error) {
	loop, err := s.openLoop()
	if err != nil {
		return 0, err
	}
	defer loop.Close()
	mount, err := mountExt4(loop)
	if err != nil {
		return 0, err
	}
	defer mount.Close()
	root, err := unix.Openat(int(mount.Fd()), ".", unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, os.NewSyscallError("open the disk's root", err)
	}
	defer unix.Close(root)

	err = errors.Join(s.setBarriers(loop, mount, keepOrder), unix.Syncfs(root))
	if errors.Is(err, unix.EROFS) || errors.Is(err, unix.EIO) {
		return 0, status.Errorf(codes.DataLoss, "the sandbox's filesystem has failed: %v", err)
	}
	return diskMark(loop), os.NewSyscallError("flush the disk", err)
}

// extraMount returns a second mount of the sandbox's filesystem, which outlives the sandbox.
func (s sandbox) extraMount() (*os.File, error) {
	loop, err := s.openLoop()
	if err != nil {
		return nil, err
	}
	defer loop.Close()
	return mountExt4(loop)
}

// setBarriers turns on or off the syncing of the image at each journal commit.
func (s sandbox) setBarriers(loop, mount *os.File, on bool) error {
	marker := s.path(barriersFile)
	if !on {
		if _, err := os.Stat(marker); err != nil {
			return nil //nolint:nilerr // They are off.
		}
		if err := remount(mount, "nobarrier"); err != nil {
			return err
		}
		return os.Remove(marker)
	}
	// Stop the kernel from logging every remount. Errors have a separate rate limit.
	_ = os.WriteFile(filepath.Join("/sys/fs/ext4", filepath.Base(loop.Name()), "msg_ratelimit_interval_ms"), []byte(strconv.Itoa(math.MaxInt32)), 0)
	if err := outlive.Save(marker, on); err != nil {
		return err
	}
	return remount(mount, "barrier")
}

func remount(mount *os.File, option string) error {
	config, err := unix.Fspick(int(mount.Fd()), "", unix.FSPICK_EMPTY_PATH|unix.FSPICK_CLOEXEC)
	if err != nil {
		return os.NewSyscallError("fspick", err)
	}
	defer unix.Close(config)
	if err := unix.FsconfigSetFlag(config, option); err != nil {
		return os.NewSyscallError("fsconfig", err)
	}
	return os.NewSyscallError("remount", unix.FsconfigReconfigure(config))
}

// diskMark returns the number of sectors written to a loop device, plus one, or zero if that is
// unknown. Unlike the image's modification time, it ignores the delayed discards that follow a
// deletion.
func diskMark(loop *os.File) uint64 {
	const sectorsWritten = 6
	dir := filepath.Join("/sys/block", filepath.Base(loop.Name()))
	counting, _ := os.ReadFile(filepath.Join(dir, "queue", "iostats"))
	stat, _ := os.ReadFile(filepath.Join(dir, "stat"))
	if fields := strings.Fields(string(stat)); string(counting) == "1\n" && len(fields) > sectorsWritten {
		if sectors, err := strconv.ParseUint(fields[sectorsWritten], 10, 64); err == nil {
			return sectors + 1
		}
	}
	return 0
}
