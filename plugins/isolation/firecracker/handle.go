package main

import (
	"github.com/coppice/coppice/plugins/isolation/outlive"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
)

// handleVersion is the format version of the handle's state, a sandbox's directory and its jail.
const handleVersion = 1

// adopt returns a handle's sandbox and its Firecracker, which may have ended.
func (d *driver) adopt(handle *isolationv1.Handle) (sandbox, outlive.Process, error) {
	s, err := d.sandbox(handle.GetSandboxId())
	if err != nil {
		return s, outlive.Process{}, err
	}
	firecracker, err := outlive.Adopt(handle, handleVersion)
	return s, firecracker, err
}
