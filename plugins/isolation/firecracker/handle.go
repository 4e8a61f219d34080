package main

import (
	"encoding/json"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"

	"github.com/coppice/coppice/plugins/isolation/outlive"
)

// handleVersion covers the handle's state, a sandbox's directory and its jail.
const handleVersion = 1

func newHandle(s sandbox, firecracker outlive.Process) (*isolationv1.Handle, error) {
	state, err := json.Marshal(firecracker)
	return &isolationv1.Handle{SandboxId: s.id, Version: handleVersion, State: state}, err
}

// adopt returns a handle's sandbox and its Firecracker, which may have ended.
func (d *driver) adopt(handle *isolationv1.Handle) (sandbox, outlive.Process, error) {
	var firecracker outlive.Process
	s, err := d.sandbox(handle.GetSandboxId())
	if err != nil {
		return s, firecracker, err
	}
	if handle.GetVersion() != handleVersion {
		return s, firecracker, status.Errorf(codes.InvalidArgument, "the handle has version %d, but this driver reads version %d: upgrade it", handle.GetVersion(), handleVersion)
	}
	if err := json.Unmarshal(handle.GetState(), &firecracker); err != nil {
		return s, firecracker, status.Errorf(codes.InvalidArgument, "the handle is not one of this driver's: %v", err)
	}
	return s, firecracker, nil
}
