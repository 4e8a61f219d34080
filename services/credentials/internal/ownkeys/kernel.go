package ownkeys

import (
	"log/slog"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// After a revocation, the root key in memory is the only way to store running sessions,
// and a restart of this service must not lose it. So the kernel's keyring of the service's
// user holds a copy. That is on no disk, and the kernel drops it on time by itself.

const (
	keyType = "user"
	// ownerOnly gives every right to the key's possessor and its user, and none to others.
	ownerOnly = 0x3f3f0000
)

var warnOfKeyring sync.Once

func description(id string) string { return "coppice-root-key:" + id }

func entrust(root rootKey, lasting time.Duration) {
	// To the kernel, no time means for ever.
	if lasting < time.Second {
		return
	}
	// Only its possessor can set a new key up, and this thread's keyring makes it that.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	serial, err := unix.AddKey(keyType, description(root.id()), root, unix.KEY_SPEC_THREAD_KEYRING)
	for _, step := range [][2]int{{unix.KEYCTL_SETPERM, ownerOnly}, {unix.KEYCTL_SET_TIMEOUT, int(lasting.Seconds())}, {unix.KEYCTL_LINK, unix.KEY_SPEC_USER_KEYRING}} {
		if err == nil {
			_, err = unix.KeyctlInt(step[0], serial, step[1], 0, 0)
		}
	}
	_, _ = unix.KeyctlInt(unix.KEYCTL_UNLINK, serial, unix.KEY_SPEC_THREAD_KEYRING, 0, 0)
	if err != nil {
		warnOfKeyring.Do(func() {
			slog.Warn("the kernel's keyring cannot be used, so a restart of this service during a revocation loses the work that is not stored", "error", err)
		})
	}
}

func recall(id string) rootKey {
	root := make(rootKey, rootKeySize)
	serial, err := unix.KeyctlSearch(unix.KEY_SPEC_USER_KEYRING, keyType, description(id), 0)
	if err == nil {
		_, err = unix.KeyctlBuffer(unix.KEYCTL_READ, serial, root, 0)
	}
	if err != nil || root.id() != id {
		return nil
	}
	return root
}

func withdraw(id string) {
	if serial, err := unix.KeyctlSearch(unix.KEY_SPEC_USER_KEYRING, keyType, description(id), 0); err == nil {
		_, _ = unix.KeyctlInt(unix.KEYCTL_INVALIDATE, serial, 0, 0, 0) // or else it runs out
	}
}
