package sandbox

import (
	"context"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	"github.com/coppice/coppice/services/node/internal/volume"
)

// CopyDisk gives target the sandbox's disk as it is now. Unlike Capture it does not count
// as a snapshot, so the next tick still finds whatever has changed since the last one.
func (s *Sandbox) CopyDisk(caller context.Context, target volume.Image) (*nodev1.SnapshotInfo, error) {
	s.busy.Lock()
	defer s.busy.Unlock()
	if s.heldByFence() {
		return nil, errFenced
	}
	if s.life.Err() != nil {
		return nil, context.Cause(s.life)
	}
	s.flush()
	info := &nodev1.SnapshotInfo{GuestKernel: s.record.GetGuestKernel(), Size: s.record.GetSize()}
	return info, s.explain(s.captureDisk(s.lifeFor(caller), target, info, s.Status().GetState()))
}
