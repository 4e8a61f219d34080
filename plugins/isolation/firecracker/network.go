package main

import (
	"errors"
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
)

// namespaceMask selects the part of a namespace's inode number that the kernel allocates, lowest
// first.
const namespaceMask = 0x0fff_ffff

// enterNetwork moves this thread into a slot's namespace, or a new one if network is nil, and
// returns the uid to run as. The uid is derived from the namespace's inode, so no two VMs on a host
// share one, whichever node started them.
func enterNetwork(network *isolationv1.Network, firstUID int) (int, error) {
	if err := enterNamespace(network); err != nil {
		return 0, fmt.Errorf("enter the network namespace: %w", err)
	}
	var namespace unix.Stat_t
	if err := unix.Stat("/proc/thread-self/ns/net", &namespace); err != nil {
		return 0, os.NewSyscallError("stat the network namespace", err)
	}
	uid := firstUID + int(namespace.Ino&namespaceMask)
	if network == nil {
		return uid, nil
	}
	if err := chownTap(network.GetDevice(), uid); err != nil {
		return 0, fmt.Errorf("take over the tap device %q: %w", network.GetDevice(), err)
	}
	return uid, nil
}

func enterNamespace(network *isolationv1.Network) error {
	if network == nil {
		return unix.Unshare(unix.CLONE_NEWNET)
	}
	namespace, err := os.Open(network.GetNamespacePath())
	if err != nil {
		return err
	}
	defer namespace.Close()
	return unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET)
}

func chownTap(name string, uid int) error {
	request, err := unix.NewIfreq(name)
	if err != nil {
		return err
	}
	request.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI | unix.IFF_VNET_HDR)
	// A child that another launch forked meanwhile would inherit the descriptor and keep the tap
	// busy.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	tun, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("open /dev/net/tun", err)
	}
	defer unix.Close(tun)
	if err := unix.IoctlIfreq(tun, unix.TUNSETIFF, request); err != nil {
		return err
	}
	return errors.Join(unix.IoctlSetInt(tun, unix.TUNSETOWNER, uid), unix.IoctlSetInt(tun, unix.TUNSETGROUP, uid))
}
