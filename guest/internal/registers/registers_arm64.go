package registers

// KeepsFirstArgument says whether a call's first argument can still be read once it has begun. Here
// the result takes its register.
const KeepsFirstArgument = false

var syscallInstruction = []byte{0x01, 0x00, 0x00, 0xd4}

// Number identifies the system call.
func (c *Call) Number() uint64 { return c.raw.Regs[8] }

// Leave marks the thread as being in no call, which no register records here.
func (*Call) Leave() {}

// LooksRefused reports whether the result may be what a seccomp filter's trap leaves: the first
// argument. A call that has succeeded can look the same.
func (c *Call) LooksRefused() bool { return c.Result() >= 0 }

func (c *Call) result() *uint64 { return &c.raw.Regs[0] }

func (c *Call) arguments() [6]*uint64 {
	r := &c.raw.Regs
	return [...]*uint64{&r[0], &r[1], &r[2], &r[3], &r[4], &r[5]}
}
