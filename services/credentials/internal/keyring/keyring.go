// Package keyring keeps keys for this service's next start, in the kernel's keyring of the
// service's user. That is on no disk, and the kernel drops a key on time by itself.
package keyring

import (
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

const (
	keyType = "user"
	// ownerOnly gives every right to the key's possessor and its user, and none to others.
	ownerOnly = 0x3f3f0000
)

// Put keeps a key under a name for some time, in place of any that has the name.
func Put(name string, key []byte, lasting time.Duration) error {
	// To the kernel, no time means for ever.
	if lasting < time.Second {
		return nil
	}
	// Only its possessor can set a new key up, and this thread's keyring makes it that.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	serial, err := unix.AddKey(keyType, name, key, unix.KEY_SPEC_THREAD_KEYRING)
	for _, step := range [][2]int{{unix.KEYCTL_SETPERM, ownerOnly}, {unix.KEYCTL_SET_TIMEOUT, int(lasting.Seconds())}, {unix.KEYCTL_LINK, unix.KEY_SPEC_USER_KEYRING}} {
		if err == nil {
			_, err = unix.KeyctlInt(step[0], serial, step[1], 0, 0)
		}
	}
	_, _ = unix.KeyctlInt(unix.KEYCTL_UNLINK, serial, unix.KEY_SPEC_THREAD_KEYRING, 0, 0)
	return err
}

// Get returns the key of a name, or nil unless there is one of that size.
func Get(name string, size int) []byte {
	serial, err := unix.KeyctlSearch(unix.KEY_SPEC_USER_KEYRING, keyType, name, 0)
	if err != nil {
		return nil
	}
	key := make([]byte, size)
	if length, err := unix.KeyctlBuffer(unix.KEYCTL_READ, serial, key, 0); err != nil || length != size {
		return nil
	}
	return key
}

// Delete drops a key, if it is there.
func Delete(name string) {
	if serial, err := unix.KeyctlSearch(unix.KEY_SPEC_USER_KEYRING, keyType, name, 0); err == nil {
		_, _ = unix.KeyctlInt(unix.KEYCTL_INVALIDATE, serial, 0, 0, 0) // or else it runs out
	}
}
