// Package mounts makes bind mounts and removes trees that hold mounts.
package mounts

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// busyTime is how long a mount may stay in use by processes that are exiting.
const busyTime = 2 * time.Second

// At reports whether something is mounted at path.
func At(path string) bool {
	mounted, _ := mountinfo.Mounted(path)
	return mounted
}

// Bind bind-mounts a file or directory on target, which it creates if necessary.
func Bind(source, target string) error {
	info, err := os.Stat(source)
	if err != nil {
		return err
	}
	if info.IsDir() {
		err = os.Mkdir(target, 0o700)
	} else {
		err = unix.Mknod(target, unix.S_IFREG, 0)
	}
	if err == nil || errors.Is(err, fs.ErrExist) {
		err = unix.Mount(source, target, "", unix.MS_BIND, "")
	}
	if err != nil {
		return fmt.Errorf("mount %s on %s: %w", source, target, err)
	}
	return nil
}

// RemoveTree unmounts all that is under dir, and only then removes dir, so that
// nothing is deleted through a mount.
func RemoveTree(dir string) error {
	for {
		found, err := mountinfo.GetMounts(mountinfo.PrefixFilter(dir))
		if err != nil {
			return err
		}
		if len(found) == 0 {
			return os.RemoveAll(dir)
		}
		slices.SortFunc(found, func(a, b *mountinfo.Info) int { return len(b.Mountpoint) - len(a.Mountpoint) })
		var failures []error
		for _, mount := range found {
			if err := unmount(mount.Mountpoint); err != nil {
				failures = append(failures, fmt.Errorf("unmount %s: %w", mount.Mountpoint, err))
			}
		}
		// One mount can hide another until the next round.
		if len(failures) == len(found) {
			return errors.Join(failures...)
		}
	}
}

func unmount(path string) error {
	for deadline := time.Now().Add(busyTime); time.Now().Before(deadline); time.Sleep(20 * time.Millisecond) {
		if err := unix.Unmount(path, unix.UMOUNT_NOFOLLOW); !errors.Is(err, unix.EBUSY) {
			return err
		}
	}
	// Detach it lazily. A process that still uses the filesystem keeps it until it exits.
	return unix.Unmount(path, unix.UMOUNT_NOFOLLOW|unix.MNT_DETACH)
}
