// Package registers reads and changes the system call of a thread that ptrace has stopped under gVisor.
package registers

import (
	"bytes"

	"golang.org/x/sys/unix"
)

// Call is a copy of a thread's registers, at or just after a system call.
type Call struct{ raw unix.PtraceRegs }

// Load copies a stopped thread's registers.
func Load(tid int) (*Call, error) {
	c := &Call{}
	return c, unix.PtraceGetRegs(tid, &c.raw)
}

// Store gives the thread these registers.
func (c *Call) Store(tid int) error { return unix.PtraceSetRegs(tid, &c.raw) }

// Result is what the call returns: a negated error number if it failed.
func (c *Call) Result() int64 { return int64(*c.result()) }

// Fail makes the call return an error number, or success for zero.
func (c *Call) Fail(errno unix.Errno) { *c.result() = -uint64(errno) }

// Argument returns one of the six arguments. See KeepsFirstArgument.
func (c *Call) Argument(index int) uint64 { return *c.arguments()[index] }

// SetArgument changes one of them.
func (c *Call) SetArgument(index int, value uint64) { *c.arguments()[index] = value }

// Repeat moves the thread back to a call that a seccomp filter has refused.
func (c *Call) Repeat() {
	c.Leave()
	c.raw.SetPC(c.raw.PC() - uint64(len(syscallInstruction)))
}

// FollowsCall reports whether the instruction before the thread's next is a system call.
func (c *Call) FollowsCall(tid int) bool {
	previous := make([]byte, len(syscallInstruction))
	_, _ = unix.PtracePeekText(tid, uintptr(c.raw.PC())-uintptr(len(previous)), previous)
	return bytes.Equal(previous, syscallInstruction)
}
