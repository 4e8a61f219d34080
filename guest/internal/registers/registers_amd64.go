package registers

import "math"

// KeepsFirstArgument says whether a call's first argument can still be read once it has begun.
const KeepsFirstArgument = true

var syscallInstruction = []byte{0x0f, 0x05}

// Number identifies the system call.
func (c *Call) Number() uint64 { return c.raw.Orig_rax }

// Leave marks the thread as being in no call.
func (c *Call) Leave() { c.raw.Orig_rax = math.MaxUint64 }

// LooksRefused reports whether the result is what a seccomp filter's trap leaves: the call's number.
func (c *Call) LooksRefused() bool { return c.raw.Rax == c.raw.Orig_rax }

func (c *Call) result() *uint64 { return &c.raw.Rax }

func (c *Call) arguments() [6]*uint64 {
	r := &c.raw
	return [...]*uint64{&r.Rdi, &r.Rsi, &r.Rdx, &r.R10, &r.R8, &r.R9}
}
