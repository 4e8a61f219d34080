package sandboxnet

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime"

	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// inNewNamespace creates a network namespace, opens it as created and runs configure in it.
func inNewNamespace(created *netns.NsHandle, configure func() error) error {
	return onLockedThread(func() (err error) {
		if *created, err = netns.New(); err != nil {
			return fmt.Errorf("create a network namespace (requires root): %w", err)
		}
		if err := setIPv6("all", false); err != nil {
			return err
		}
		return configure()
	})
}

// pin bind-mounts a namespace at path.
func pin(namespace netns.NsHandle, path string) error {
	if err := unix.Mknod(path, unix.S_IFREG|0o600, 0); err != nil {
		return fmt.Errorf("create %s: %w", path, err)
	}
	if err := unix.Mount(fmt.Sprintf("/proc/self/fd/%d", int(namespace)), path, "", unix.MS_BIND, ""); err != nil {
		return fmt.Errorf("pin a network namespace at %s: %w", path, err)
	}
	return nil
}

// InNamespace runs job in the network namespace at path. Sockets that job opens stay in that
// namespace.
func InNamespace(path string, job func() error) error {
	return onLockedThread(func() error {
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

// onLockedThread runs a job that changes its thread's network namespace, and then restores the
// namespace. If that fails, the thread stays locked and exits with its goroutine.
func onLockedThread(job func() error) error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		original, err := netns.Get()
		if err != nil {
			result <- err
			return
		}
		err = job()
		returnErr := netns.Set(original)
		if returnErr == nil {
			runtime.UnlockOSThread()
		}
		result <- errors.Join(err, returnErr, original.Close())
	}()
	return <-result
}

// setIPv6 turns IPv6 on or off for a device. "all" includes those that are created later.
func setIPv6(device string, enabled bool) error {
	disabled := "1"
	if enabled {
		disabled = "0"
	}
	err := os.WriteFile("/proc/sys/net/ipv6/conf/"+device+"/disable_ipv6", []byte(disabled), 0)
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
	// EINVAL means that nothing is mounted on the file.
	if err != nil && !errors.Is(err, unix.EINVAL) {
		return fmt.Errorf("unpin the network namespace at %s: %w", path, err)
	}
	return os.Remove(path)
}
