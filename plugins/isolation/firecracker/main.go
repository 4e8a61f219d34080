// Command coppice-isolation-firecracker is the isolation driver for hosts with
// KVM. It runs each sandbox as a Firecracker microVM, under the jailer. Its
// settings are described in docs/isolation.md.
package main

import (
	"runtime"

	"github.com/coppice/coppice/plugins/isolation"
)

// A launch uses up a thread. That must not be the main one, which cannot end.
func init() { runtime.LockOSThread() }

func main() { isolation.Serve(&driver{}) }
