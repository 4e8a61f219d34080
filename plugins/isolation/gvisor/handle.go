package main

import (
	"encoding/json"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"

	"github.com/coppice/coppice/plugins/isolation/outlive"
)

// handleVersion covers the handle's state and the files of a sandbox's directory.
const handleVersion = 1

func newHandle(s sandbox, sentry outlive.Process) (*isolationv1.Handle, error) {
	state, err := json.Marshal(sentry)
	return &isolationv1.Handle{SandboxId: s.id, Version: handleVersion, State: state}, err
}

// adopt returns a handle's sandbox and its sentry, which is gVisor's kernel.
func (d *driver) adopt(handle *isolationv1.Handle) (sandbox, outlive.Process, error) {
	var sentry outlive.Process
	s, err := d.sandbox(handle.GetSandboxId())
	if err != nil {
		return s, sentry, err
	}
	if handle.GetVersion() != handleVersion {
		return s, sentry, status.Errorf(codes.InvalidArgument, "the handle has version %d, but this driver reads version %d: upgrade it", handle.GetVersion(), handleVersion)
	}
	if err := json.Unmarshal(handle.GetState(), &sentry); err != nil {
		return s, sentry, status.Errorf(codes.InvalidArgument, "the handle is not one of this driver's: %v", err)
	}
	return s, sentry, nil
}

// running returns a handle's sandbox, or errEnded.
func (d *driver) running(handle *isolationv1.Handle) (sandbox, error) {
	s, sentry, err := d.adopt(handle)
	if err != nil {
		return s, err
	}
	return s, sentry.Check()
}
