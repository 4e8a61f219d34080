package sandbox

import (
	"context"
	"crypto/rand"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
)

// changes is what a sandbox knows of how its disk differs from its snapshots.
// Sandbox.busy guards it. The zero value, as after an adoption, is like no snapshot.
type changes struct {
	// diskID names the disk's files for as long as the driver reports mark.
	diskID string
	mark   uint64
	// inSnapshot and inFullSnapshot are the ids in the last of each.
	inSnapshot, inFullSnapshot string
	// settling says that the guest began with no process of a session's. What its
	// daemon writes as it boots and is bound, such as the host name, is no change.
	settling bool
}

func startingFrom(spec Spec, mark uint64) changes {
	id := spec.DiskID
	if id == "" {
		id = rand.Text()
	}
	return changes{diskID: id, mark: mark, inSnapshot: id, inFullSnapshot: id, settling: !spec.WithMemory || spec.DiskID == ""}
}

// Changes says whether a snapshot would hold anything new.
func (s *Sandbox) Changes() (*nodev1.GetChangesResponse, error) {
	s.busy.Lock()
	defer s.busy.Unlock()
	if s.life.Err() != nil {
		return nil, context.Cause(s.life)
	}
	s.flush()
	id, _, err := s.flushDisk(false)
	if err != nil {
		return nil, s.explain(err)
	}
	return &nodev1.GetChangesResponse{
		DiskId:       id,
		DiskChanged:  id != s.changes.inSnapshot,
		StateChanged: id != s.changes.inFullSnapshot || s.memoryChanged(),
	}, nil
}

// Settle makes a sandbox that was just bound keep the id of the disk that it booted
// from, whatever call comes first.
func (s *Sandbox) Settle() {
	if s.changes.settling {
		_, err := s.Changes()
		s.tolerate("flush its disk", err)
	}
}

// flushDisk pushes the host's caches into the disk image, and returns its id.
func (s *Sandbox) flushDisk(keepOrder bool) (id string, ordered bool, err error) {
	flushed, err := s.host.Driver.FlushDisk(s.life, &isolationv1.FlushDiskRequest{Handle: s.record.GetHandle(), KeepOrder: keepOrder})
	if err != nil {
		s.endIfBroken(err)
		return "", false, err
	}
	c, mark := &s.changes, flushed.GetDiskMark()
	if onlyDaemon := c.settling && !s.memoryChanged(); mark == 0 || (mark != c.mark && !onlyDaemon) {
		c.diskID = rand.Text()
	}
	c.mark, c.settling = mark, false
	return c.diskID, flushed.GetOrdered(), nil
}

// endIfBroken ends a sandbox that could never be snapshotted again. Once it has
// ended, its disk can be.
func (s *Sandbox) endIfBroken(err error) {
	if status.Code(err) == codes.DataLoss {
		go s.end("the sandbox was stopped because its filesystem failed, as happens when the node's data disk refuses a write")
	}
}
