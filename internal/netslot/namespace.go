package netslot

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime"

	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// inNewNamespace makes a network namespace, pins it at path and runs configure in it.
func inNewNamespace(path string, configure func() error) error {
	pin, err := os.OpenFile(path, os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	if err := pin.Close(); err != nil {
		return err
	}
	return onBorrowedThread(func() error {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return fmt.Errorf("make a network namespace, which takes root: %w", err)
		}
		if err := unix.Mount("/proc/thread-self/ns/net", path, "", unix.MS_BIND, ""); err != nil {
			return fmt.Errorf("pin a network namespace at %s: %w", path, err)
		}
		if err := disableIPv6(); err != nil {
			return err
		}
		return configure()
	})
}

// Enter runs job in the namespace at path. The sockets that it makes stay there.
func Enter(path string, job func() error) error {
	return onBorrowedThread(func() error {
		namespace, err := netns.GetFromPath(path)
		if err != nil {
			return err
		}
		if err := errors.Join(netns.Set(namespace), namespace.Close()); err != nil {
			return err
		}
		return job()
	})
}

// onBorrowedThread runs a job that changes its thread's network namespace. The
// thread is put back, or if that fails, ends with its goroutine.
func onBorrowedThread(job func() error) error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		home, err := netns.Get()
		if err != nil {
			result <- err
			return
		}
		err = job()
		returnErr := netns.Set(home)
		if returnErr == nil {
			runtime.UnlockOSThread()
		}
		result <- errors.Join(err, returnErr, home.Close())
	}()
	return <-result
}

// disableIPv6 holds for devices that are made later too.
func disableIPv6() error {
	err := os.WriteFile("/proc/sys/net/ipv6/conf/all/disable_ipv6", []byte("1"), 0)
	if errors.Is(err, fs.ErrNotExist) {
		return nil // The kernel has no IPv6.
	}
	return err
}

func unpin(path string) error {
	err := unix.Unmount(path, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	// EINVAL is a file that nothing is mounted on.
	if err != nil && !errors.Is(err, unix.EINVAL) {
		return fmt.Errorf("unpin the network namespace at %s: %w", path, err)
	}
	return os.Remove(path)
}
