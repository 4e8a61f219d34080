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
// for its spec. If a step fails, the spec stays empty and runsc exits. fillBundle writes the sandbox's
// other files, and returns the spec.
func (s sandbox) launch(cmd *exec.Cmd, req *isolationv1.StartRequest, emulateCPUID bool, fillBundle func() ([]byte, error)) error {
	specGate, err := newGate(s.path(specFile))
	if err != nil {
		return err
	}
	defer specGate.open()
	start := func() error { return outlive.StartInGroups(cmd, req.GetCgroupDirs()) }
	setUp := func() error {
		spec, err := fillBundle()
		if err := errors.Join(err, s.mountRoot(req.GetDiskPath()), s.overrideMemTotal(req.GetResources().GetMemoryBytes())); err != nil {
			return err
		}
		_, err = specGate.Write(spec)
		return err
	}
	if specGate.shut {
		return onNewThread(emulateCPUID, enterNewMountNamespace, start, setUp)
	}
	return onNewThread(emulateCPUID, enterNewMountNamespace, setUp, start)
}

// onNewThread runs steps until one fails, on a thread that then ends.
func onNewThread(emulateCPUID bool, steps ...func() error) error {
	result := make(chan error)
	go func() {
		// The thread is never unlocked, so it ends with this goroutine.
		runtime.LockOSThread()
		if !emulateCPUID {
			// Where the kernel refuses, programs only start more slowly.
			_ = keepCPUIDNative()
		}
		var err error
		for i := 0; i < len(steps) && err == nil; i++ {
			err = steps[i]()
		}
		result <- err
	}()
	return <-result
}

func enterNewMountNamespace() error {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return os.NewSyscallError("unshare", err)
	}
	return os.NewSyscallError("make mounts private", unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""))
}

func (s sandbox) mountRoot(path string) error {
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
	err = s.placeRoot(mount)
	go func() {
		defer image.Close()
		defer mount.Close()
		prefetch(image, mount)
	}()
	return err
}

// placeRoot attaches the disk's mount as the sandbox's root, and records the disk's mark.
func (s sandbox) placeRoot(mount *os.File) error {
	root := s.path(rootDir)
	if err := os.Mkdir(root, 0o700); err != nil {
		return err
	}
	if err := unix.MoveMount(int(mount.Fd()), "", unix.AT_FDCWD, root, unix.MOVE_MOUNT_F_EMPTY_PATH); err != nil {
		return os.NewSyscallError("move_mount", err)
	}
	for _, name := range []string{"dev", "proc", "sys"} {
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
	return errors.Join(err, hideDev(root), outlive.Save(s.path(markFile), mark))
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
	dev := filepath.Join(root, "dev")
	const flags = unix.MS_NODEV | unix.MS_NOSUID | unix.MS_NOEXEC
	if err := unix.Mount("tmpfs", dev, "tmpfs", flags, "mode=755"); err != nil {
		return os.NewSyscallError("cover /dev", err)
	}
	return errors.Join(
		os.MkdirAll(filepath.Join(root, channelMount), 0o755),
		// Use mknod, not open: if another launch's child inherited the descriptor, the read-only
		// remount would fail.
		os.NewSyscallError("mknod", unix.Mknod(filepath.Join(root, guestMount), unix.S_IFREG|0o644, 0)),
		os.NewSyscallError("seal /dev", unix.Mount("", dev, "", flags|unix.MS_REMOUNT|unix.MS_RDONLY, "")),
	)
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
