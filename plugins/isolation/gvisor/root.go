package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/plugins/isolation/outlive"
)

// The gofer enters its root when the container is created, but opens nothing there until the
// restore. So a container can be created on an empty root, which is replaced once the disk is known.

const (
	// nextRootDir is where the empty root has room for the disk.
	nextRootDir = "next"
	// goferTimeout is how long after runsc has exited the gofer may take to enter its root.
	goferTimeout = 20 * time.Second
)

// mountPoints are the directories that runsc needs in a root.
var mountPoints = []string{"dev", "proc", "sys"}

// canReplaceRoot is true only for the version whose gofer is known to open its root that late.
func (i *installation) canReplaceRoot() bool { return i.version == knownVersion }

// mountEmptyRoot mounts a root that is read-only, so that no guest could ever lose writes in it.
func (s sandbox) mountEmptyRoot() (os.FileInfo, error) {
	root := s.path(rootDir)
	if err := os.Mkdir(root, 0o700); err != nil {
		return nil, err
	}
	err := mountSealed(root, func() (err error) {
		for _, name := range append([]string{nextRootDir}, mountPoints...) {
			err = errors.Join(err, os.Mkdir(filepath.Join(root, name), 0o755))
		}
		return err
	})
	if err := errors.Join(err, hideDev(root)); err != nil {
		return nil, err
	}
	return os.Stat(root)
}

// findGofer waits for the process of a control group that has entered root.
func findGofer(ctx context.Context, cgroupDir string, root os.FileInfo) (gofer outlive.Process, _ error) {
	ctx, cancel := context.WithTimeout(ctx, goferTimeout)
	defer cancel()
	err := outlive.Until(ctx, func() (bool, error) {
		members, err := outlive.Members(cgroupDir)
		i := slices.IndexFunc(members, func(pid int) bool { return hasRoot(pid, root) })
		if i >= 0 {
			gofer, err = outlive.Find(members[i])
		}
		return i >= 0, err
	})
	return gofer, err
}

func hasRoot(pid int, root os.FileInfo) bool {
	found, err := os.Stat(fmt.Sprintf("/proc/%d/root", pid))
	return err == nil && os.SameFile(found, root)
}

// replaceRoot makes a detached mount the gofer's root. /dev, with runsc's mounts in it, stays.
func replaceRoot(gofer outlive.Process, mount *os.File) error {
	namespace, err := os.Open(fmt.Sprintf("/proc/%d/ns/mnt", gofer.PID))
	if err != nil {
		return err
	}
	defer namespace.Close()
	root, err := os.Open(fmt.Sprintf("/proc/%d/root", gofer.PID))
	if err != nil {
		return err
	}
	defer root.Close()
	disk, err := mount.Stat()
	// The check comes last, so that both files are the gofer's even if its pid has been reused.
	if err := errors.Join(err, gofer.Check()); err != nil {
		return err
	}
	err = onNewThread(
		func() error { return unix.Unshare(unix.CLONE_FS) },
		func() error { return unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNS) },
		root.Chdir,
		func() error { return unix.Chroot(".") },
		func() error {
			return unix.MoveMount(int(mount.Fd()), "", unix.AT_FDCWD, nextRootDir, unix.MOVE_MOUNT_F_EMPTY_PATH)
		},
		func() error { return unix.Chdir(nextRootDir) },
		func() error { return unix.Mount("/dev", "dev", "", unix.MS_BIND|unix.MS_REC, "") },
		// The kernel moves every process that has the old root, and stacks that root on the new one.
		func() error { return unix.PivotRoot(".", ".") },
		func() error { return unix.Unmount(".", unix.MNT_DETACH) },
	)
	if err == nil && !hasRoot(gofer.PID, disk) {
		err = errors.New("the gofer has kept its root")
	}
	if err != nil {
		return fmt.Errorf("replace the gofer's root: %w", err)
	}
	return nil
}
