// Package writeback puts finished work on the disk before a caller hears of it. A guest with a kernel
// of its own caches writes in its memory, which a crash of the sandbox takes with it. Under gVisor the
// host caches them, and this package does nothing.
package writeback

import (
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/guest/internal/machine"
)

const (
	// maxWait keeps a disk that hangs from holding up every answer.
	maxWait = 30 * time.Second
	// cheapBytes is how much of others' data a command that wrote none waits for. Some of it may be
	// on the command's behalf, as a container's is.
	cheapBytes = 8 << 20
)

// root is nil unless Enable was called.
var root *os.File

// Enable is for a guest that has mounted its own disk, before it runs anything.
func Enable() (err error) {
	root, err = os.Open("/")
	return err
}

// Sync writes back everything.
func Sync() {
	if root != nil {
		await(unix.Syncfs)
	}
}

// AfterCommand is Sync, except that a command which wrote no data does not wait for a busy writer's.
func AfterCommand(used unix.Rusage) {
	if root == nil {
		return
	}
	if memory, _ := machine.ReadMemory(); used.Oublock > 0 || memory.Bytes("Dirty") <= cheapBytes {
		await(unix.Syncfs)
	} else {
		// On a directory, this commits ext4's journal, and so every file that was created, renamed or removed.
		await(unix.Fsync)
	}
}

// await leaves errors to those who read the files, as Linux's own writeback does.
func await(sync func(fd int) error) {
	done := make(chan error, 1)
	go func() { done <- sync(int(root.Fd())) }()
	select {
	case <-done:
	case <-time.After(maxWait):
	}
}
