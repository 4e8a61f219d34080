package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/isolation/outlive"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
)

// launch starts runsc in the sandbox's control groups, and in a new mount namespace that has the
// only mount of the disk. So no mount can leak on the host: the kernel unmounts the disk when the
// sandbox's last process exits.
//
// runsc takes about as long to initialise as the disk does to mount, so it is started first and waits
// for its spec. If a step fails, the spec stays empty and runsc exits. fillBundle mounts the root,
// writes the sandbox's other files, and returns the spec.
func (s sandbox) launch(cmd *exec.Cmd, req *isolationv1.StartRequest, emulateCPUID bool, fillBundle func() ([]byte, error)) error {
	specGate, err := newGate(s.path(specFile))
	if err != nil {
		return err
	}
	defer specGate.open()
	start := func() error { return outlive.StartInGroups(cmd, req.GetCgroupDirs()) }
	if req.GetResources().GetCpus() == 1 && req.GetCheckpointDir() == "" && specGate.shut {
		start = withOneProcessor(cmd, specGate, start)
	}
	setUp := func() error {
		spec, err := fillBundle()
		if err := errors.Join(err, s.overrideMemTotal(req.GetResources().GetMemoryBytes())); err != nil {
			return err
		}
		_, err = specGate.Write(spec)
		return err
	}
	setUpThread := func() error {
		if !emulateCPUID {
			// Where the kernel refuses, programs only start more slowly.
			_ = keepCPUIDNative()
		}
		return enterNewMountNamespace()
	}
	return onNewThread(append([]func() error{setUpThread}, specGate.order(start, setUp)...)...)
}

// onNewThread runs steps in order, on a thread that then ends.
func onNewThread(steps ...func() error) error {
	result := make(chan error)
	go func() {
		// The thread is never unlocked, so it ends with this goroutine.
		runtime.LockOSThread()
		result <- inOrder(steps...)
	}()
	return <-result
}

// inOrder runs steps until one fails.
func inOrder(steps ...func() error) (err error) {
	for i := 0; i < len(steps) && err == nil; i++ {
		err = steps[i]()
	}
	return err
}

func enterNewMountNamespace() error {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return os.NewSyscallError("unshare", err)
	}
	return os.NewSyscallError("make mounts private", unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""))
}

// mountDisk mounts an image, and has place attach the mount.
func (s sandbox) mountDisk(path string, place func(mount *os.File) error) error {
	image, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return status.Errorf(codes.InvalidArgument, "the disk image: %v", err)
	}
	loop, err := s.attachDisk(image)
	if err != nil {
		return errors.Join(err, image.Close())
	}
	defer loop.Close()
	mount, err := mountExt4(loop)
	if err != nil {
		return errors.Join(err, image.Close())
	}
	if err = s.readyDisk(mount); err == nil {
		err = place(mount)
	}
	go func() {
		defer image.Close()
		defer mount.Close()
		prefetch(image, mount)
	}()
	return err
}

// readyDisk gives a disk the mount points of a root, and records its mark.
func (s sandbox) readyDisk(mount *os.File) error {
	root := fmt.Sprintf("/proc/self/fd/%d", mount.Fd())
	for _, name := range mountPoints {
		if err := forceDirectory(filepath.Join(root, name)); err != nil {
			return err
		}
	}
	// ext4 records its mount point when a file is first opened. Trigger that now, so that it does
	// not count as a write by the guest. On a full disk this fails, and the write does count.
	if file, err := unix.Open(root, unix.O_TMPFILE|unix.O_WRONLY|unix.O_CLOEXEC, 0); err == nil {
		_ = unix.Close(file)
	}
	mark, err := s.flushDisk(false)
	return errors.Join(err, outlive.Save(s.path(markFile), mark))
}

// placeRoot attaches a disk's mount as the root of the bundle.
func (s sandbox) placeRoot(mount *os.File) error {
	root := s.path(rootDir)
	if err := os.Mkdir(root, 0o700); err != nil {
		return err
	}
	if err := unix.MoveMount(int(mount.Fd()), "", unix.AT_FDCWD, root, unix.MOVE_MOUNT_F_EMPTY_PATH); err != nil {
		return os.NewSyscallError("move_mount", err)
	}
	return hideDev(root)
}

// forceDirectory makes a mount point a directory, replacing anything else that a guest left there.
func forceDirectory(path string) error {
	info, err := os.Lstat(path)
	if err == nil && info.IsDir() {
		return nil
	}
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return os.Mkdir(path, 0o755)
}

// hideDev mounts a tmpfs over the image's /dev. runsc makes its bind mounts on the host as well as
// in the sandbox, and must not follow paths there that a guest has created.
func hideDev(root string) error {
	return mountSealed(filepath.Join(root, "dev"), func() error {
		return errors.Join(
			os.MkdirAll(filepath.Join(root, channelMount), 0o755),
			// Use mknod, not open: if another launch's child inherited the descriptor, the read-only
			// remount would fail.
			os.NewSyscallError("mknod", unix.Mknod(filepath.Join(root, guestMount), unix.S_IFREG|0o644, 0)),
		)
	})
}

// mountSealed mounts a tmpfs, and makes it read-only once fill has run.
func mountSealed(dir string, fill func() error) error {
	const flags = unix.MS_NODEV | unix.MS_NOSUID | unix.MS_NOEXEC
	if err := unix.Mount("tmpfs", dir, "tmpfs", flags, "mode=755"); err != nil {
		return fmt.Errorf("cover %s: %w", dir, err)
	}
	return errors.Join(fill(), os.NewSyscallError("remount", unix.Mount("", dir, "", flags|unix.MS_REMOUNT|unix.MS_RDONLY, "")))
}

// overrideMemTotal sets the guest's total memory. runsc has no flag for that, and would use either
// the host's or the control group's, which includes headroom.
func (s sandbox) overrideMemTotal(bytes uint64) error {
	if err := os.WriteFile(s.path(meminfoFile), fmt.Appendf(nil, "MemTotal: %d kB\n", bytes>>10), 0o444); err != nil {
		return err
	}
	// The gofer and the sentry may mount procfs only while an uncovered one is visible. They manage
	// without, but the kernel logs each refusal.
	if os.Mkdir(s.path(procDir), 0o700) == nil {
		_ = unix.Mount("/proc", s.path(procDir), "", unix.MS_BIND|unix.MS_REC, "")
	}
	return os.NewSyscallError("cover /proc/meminfo", unix.Mount(s.path(meminfoFile), "/proc/meminfo", "", unix.MS_BIND, ""))
}
