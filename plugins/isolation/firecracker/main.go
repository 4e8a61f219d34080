// Command coppice-isolation-firecracker is the isolation driver for hosts with
// KVM. It runs each sandbox as a Firecracker microVM, under the jailer. Its
// settings are described in docs/isolation.md.
package main

import (
	"runtime"

	"github.com/coppice/coppice/plugins/isolation"
)

// Each launch ends the thread that it ran on. The main thread cannot end, so keep launches off it.
func init() { runtime.LockOSThread() }

func main() { isolation.Serve(&driver{}) }
