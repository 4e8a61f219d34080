package main

import (
	"os"

	"golang.org/x/sys/unix"
)

// gate is a new, empty file with a lease on it. The kernel holds up a process that opens the file
// until the gate is opened. So runsc can be started early and waits, in any release, at the step that
// needs the file.
//
// The wait also ends if the plugin dies, or after fs.lease-break-time, which is 45 seconds. What
// runsc finds then must make it fail.
type gate struct {
	*os.File
	// shut is false on a host that has leases turned off.
	shut bool
}

func newGate(path string) (gate, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return gate{}, err
	}
	_, err = unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_WRLCK)
	return gate{file, err == nil}, nil
}

func (g gate) open() {
	// Closing is not enough, since another launch's child may have inherited the descriptor.
	_, _ = unix.FcntlInt(g.Fd(), unix.F_SETLEASE, unix.F_UNLCK)
	_ = g.Close()
}

// reached reports whether a process is waiting at the gate.
func (g gate) reached() (bool, error) {
	lease, err := unix.FcntlInt(g.Fd(), unix.F_GETLEASE, 0)
	return lease != unix.F_WRLCK, os.NewSyscallError("fcntl", err)
}

// order puts the start of a process before the work that it needs, if the gate will hold it up.
func (g gate) order(start, setUp func() error) []func() error {
	if g.shut {
		return []func() error{start, setUp}
	}
	return []func() error{setUp, start}
}
