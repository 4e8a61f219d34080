package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/isolation/outlive"
)

var ext4Options = []string{
	// A barrier would fsync the whole image, and snapshots provide durability instead. Setting the
	// loop device to `write through` has the same effect, but persists and would endanger the
	// device's next user.
	"nobarrier",
	// Zeroing inode tables would fill the holes of a sparse image.
	"noinit_itable",
	// Deleted files become holes, which snapshots skip.
	"discard",
}

const (
	loopControl = "/dev/loop-control"
	// loopAttempts bounds the race with others for a free loop device.
	loopAttempts = 1000
)

// loopName marks a loop device as this sandbox's, since numbers are reused.
func (s sandbox) loopName() string { return "coppice-" + s.id }

// attachDisk returns a loop device that detaches itself once it is closed and unmounted.
func (s sandbox) attachDisk(image *os.File) (*os.File, error) {
	devices, err := os.OpenFile(loopControl, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer devices.Close()

	// Direct I/O would avoid caching data twice. But on older kernels, btrfs computes a wrong
	// checksum for a page that changes during a direct write.
	config := unix.LoopConfig{Fd: uint32(image.Fd()), Info: unix.LoopInfo64{Flags: unix.LO_FLAGS_AUTOCLEAR}}
	copy(config.Info.File_name[:], s.loopName())
	for range loopAttempts {
		number, err := unix.IoctlRetInt(int(devices.Fd()), unix.LOOP_CTL_GET_FREE)
		if err != nil {
			return nil, fmt.Errorf("find a free loop device: %w", err)
		}
		loop, err := os.OpenFile(fmt.Sprintf("/dev/loop%d", number), os.O_RDWR, 0)
		if errors.Is(err, unix.ENXIO) {
			continue
		}
		if err != nil {
			return nil, err
		}
		if err = unix.IoctlLoopConfigure(int(loop.Fd()), &config); err == nil {
			if err = outlive.Save(s.path(loopFile), loop.Name()); err == nil {
				return loop, nil
			}
		}
		_ = loop.Close()
		if !errors.Is(err, unix.EBUSY) {
			return nil, fmt.Errorf("attach %s to %s: %w", image.Name(), loop.Name(), err)
		}
	}
	return nil, status.Error(codes.ResourceExhausted, "every free loop device was taken by another process first")
}

// openLoop returns the sandbox's loop device, or outlive.ErrEnded if it has none.
func (s sandbox) openLoop() (*os.File, error) {
	var path string
	found, err := outlive.Load(s.path(loopFile), &path)
	if err != nil {
		return nil, err
	}
	if !found {
		return nil, outlive.ErrEnded
	}
	loop, err := os.Open(path)
	if err == nil {
		var info *unix.LoopInfo64
		if info, err = unix.IoctlLoopGetStatus64(int(loop.Fd())); err == nil && unix.ByteSliceToString(info.File_name[:]) == s.loopName() {
			return loop, nil
		}
		_ = loop.Close()
	}
	if err == nil || errors.Is(err, unix.ENXIO) || errors.Is(err, fs.ErrNotExist) {
		return nil, outlive.ErrEnded
	}
	return nil, err
}

// mountExt4 returns a detached mount, which lasts until it is closed. If the device is already
// mounted, it is a second mount of the same filesystem.
func mountExt4(loop *os.File) (*os.File, error) {
	config, err := unix.Fsopen("ext4", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("fsopen", err)
	}
	defer unix.Close(config)
	err = unix.FsconfigSetString(config, "source", loop.Name())
	for _, option := range ext4Options {
		err = errors.Join(err, unix.FsconfigSetFlag(config, option))
	}
	if err != nil {
		return nil, os.NewSyscallError("fsconfig", err)
	}
	if err := unix.FsconfigCreate(config); err != nil {
		return nil, fmt.Errorf("mount the disk image, which must hold a sound ext4 filesystem: %w", err)
	}
	mount, err := unix.Fsmount(config, unix.FSMOUNT_CLOEXEC, unix.MOUNT_ATTR_NODEV|unix.MOUNT_ATTR_NOSUID|unix.MOUNT_ATTR_NOATIME)
	if err != nil {
		return nil, os.NewSyscallError("fsmount", err)
	}
	return os.NewFile(uintptr(mount), loop.Name()), nil
}

// awaitDiskRelease waits for the unmount that follows the last process's exit.
func (s sandbox) awaitDiskRelease(ctx context.Context) error {
	return outlive.Until(ctx, func() (bool, error) {
		loop, err := s.openLoop()
		if errors.Is(err, outlive.ErrEnded) {
			return true, nil
		}
		if err != nil {
			return false, err
		}
		return false, loop.Close()
	})
}
