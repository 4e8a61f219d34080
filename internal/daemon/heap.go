package daemon

// ballast is never written, so it uses no physical memory, but the garbage collector counts it.
var ballast []byte //nolint:unused // It only has to be there.

// AllocateHeapBallast makes garbage collection less frequent. A service that relays streams with a
// heap of a few MiB would otherwise collect after every few messages.
func AllocateHeapBallast() { ballast = make([]byte, 32<<20) }
