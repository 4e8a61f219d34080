// Package keyring stores keys in the Linux kernel's keyring, so that they survive a restart of this
// service. The keyring is never written to disk, and the kernel deletes each key when it expires.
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

// Put stores a key for the given time, replacing any key of the same name.
func Put(name string, key []byte, ttl time.Duration) error {
	// The kernel would treat a timeout of zero as no expiry.
	if ttl < time.Second {
		return nil
	}
	// Only a key's possessor may set its permissions, so add it to this thread's keyring first.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	serial, err := unix.AddKey(keyType, name, key, unix.KEY_SPEC_THREAD_KEYRING)
	for _, step := range [][2]int{{unix.KEYCTL_SETPERM, ownerOnly}, {unix.KEYCTL_SET_TIMEOUT, int(ttl.Seconds())}, {unix.KEYCTL_LINK, unix.KEY_SPEC_USER_KEYRING}} {
		if err == nil {
			_, err = unix.KeyctlInt(step[0], serial, step[1], 0, 0)
		}
	}
	_, _ = unix.KeyctlInt(unix.KEYCTL_UNLINK, serial, unix.KEY_SPEC_THREAD_KEYRING, 0, 0)
	return err
}

// Get returns the named key, or nil if there is none of that size.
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
		_, _ = unix.KeyctlInt(unix.KEYCTL_INVALIDATE, serial, 0, 0, 0) // If this fails, the key still expires.
	}
}
