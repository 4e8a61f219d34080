// Command coppice-isolation-gvisor is the isolation driver for hosts without
// usable KVM. It runs each sandbox under gVisor's runsc, with the disk image
// loop-mounted where only that sandbox can see it. It needs Linux 5.8.
//
// Its settings are `runsc`, the path of that program (by default the one beside
// the plugin, or else on PATH), and `platform` (by default systrap).
package main

import (
	"runtime"

	"github.com/coppice/coppice/plugins/isolation"
)

// Each launch ends the thread that it ran on. The main thread cannot end, so keep launches off it.
func init() { runtime.LockOSThread() }

func main() { isolation.Serve(&driver{}) }
