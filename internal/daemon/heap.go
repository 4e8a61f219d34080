package daemon

// slack is never touched, and so takes no memory, but the collector counts it.
var slack []byte //nolint:unused // It only has to be there.

// CollectLessOften is for a service that relays streams. With a heap of a few MiB it
// would collect after every few messages.
func CollectLessOften() { slack = make([]byte, 32<<20) }
