package outlive

import (
	"encoding/json"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
)

// NewHandle returns the handle of a sandbox that lives as long as process p. version is the
// driver's own, and also covers any other state that it keeps for a sandbox.
func NewHandle(sandboxID string, version uint32, p Process) (*isolationv1.Handle, error) {
	state, err := json.Marshal(p)
	return &isolationv1.Handle{SandboxId: sandboxID, Version: version, State: state}, err
}

// Adopt returns the process of a handle that NewHandle made with that version.
func Adopt(handle *isolationv1.Handle, version uint32) (Process, error) {
	var p Process
	if handle.GetVersion() != version {
		return p, status.Errorf(codes.InvalidArgument, "the handle has version %d, but this driver reads version %d: upgrade it", handle.GetVersion(), version)
	}
	if err := json.Unmarshal(handle.GetState(), &p); err != nil {
		return p, status.Errorf(codes.InvalidArgument, "the handle is not one of this driver's: %v", err)
	}
	return p, nil
}
