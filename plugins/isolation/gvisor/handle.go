package main

import (
	"github.com/coppice/coppice/plugins/isolation/outlive"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
)

// handleVersion is the format version of the handle's state and of a sandbox's directory.
const handleVersion = 1

// adopt returns a handle's sandbox and its sentry, which is gVisor's kernel.
func (d *driver) adopt(handle *isolationv1.Handle) (sandbox, outlive.Process, error) {
	s, err := d.sandbox(handle.GetSandboxId())
	if err != nil {
		return s, outlive.Process{}, err
	}
	sentry, err := outlive.Adopt(handle, handleVersion)
	return s, sentry, err
}

// running returns a handle's sandbox, or outlive.ErrEnded.
func (d *driver) running(handle *isolationv1.Handle) (sandbox, error) {
	s, sentry, err := d.adopt(handle)
	if err != nil {
		return s, err
	}
	return s, sentry.Check()
}
