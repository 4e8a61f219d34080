package sandbox

import (
	"context"
	"crypto/rand"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/filename"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	"github.com/coppice/coppice/services/node/internal/volume"
)

// changes is what a sandbox knows of its disk's files.
// Sandbox.busy guards it. The zero value, as after an adoption, is like no snapshot.
type changes struct {
	// diskID names the disk's files for as long as the driver reports mark.
	diskID string
	mark   uint64
	// settling says that the guest began with no process of a session's. What its
	// daemon writes as it boots and is bound, such as the host name, is no change.
	settling bool
	// restingAt, if not zero, is the activity's rest at the last flush.
	restingAt uint64
}

// saved is a snapshot, and the id of the disk in it.
type saved struct {
	image  volume.Image
	diskID string
	// pausedSince says that the sandbox has not run since it was taken.
	pausedSince bool
}

// noteSaved is told of what the sandbox started from, and of each snapshot.
func (s *Sandbox) noteSaved(snapshot saved, full bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.last = snapshot; full {
		s.lastFull = snapshot
	}
}

// noteAllSaved records that a snapshot holds the disk of a sandbox that has not run since.
func (s *Sandbox) noteAllSaved() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.record.Sandbox.Saved = true
	s.tolerate("record its snapshot", s.save())
}

// Forget is told that a snapshot, or all of a session's, no longer holds anything.
func (s *Sandbox) Forget(deleted volume.Image) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, snapshot := range []*saved{&s.last, &s.lastFull} {
		if filename.Within(string(snapshot.image), string(deleted)) {
			*snapshot = saved{}
		}
	}
}

func startingFrom(spec Spec, mark uint64) changes {
	id := spec.DiskID
	if id == "" {
		id = rand.Text()
	}
	return changes{diskID: id, mark: mark, settling: !spec.WithMemory || spec.DiskID == ""}
}

// Changes says whether a snapshot would hold anything new.
func (s *Sandbox) Changes() (*nodev1.GetChangesResponse, error) {
	s.busy.Lock()
	defer s.busy.Unlock()
	if s.life.Err() != nil {
		return nil, context.Cause(s.life)
	}
	if s.savedWhole() {
		return &nodev1.GetChangesResponse{DiskId: s.changes.diskID}, nil
	}
	// A guest that has had no process and no call since is left asleep.
	if rest := s.rest(); rest == 0 || rest != s.changes.restingAt {
		s.flush()
		rest = s.rest()
		if _, _, err := s.flushDisk(s.life, false); err != nil {
			return nil, s.explain(err)
		}
		s.changes.restingAt = rest
	}
	id, memoryChanged := s.changes.diskID, s.memoryChanged()
	s.mu.Lock()
	defer s.mu.Unlock()
	return &nodev1.GetChangesResponse{DiskId: id, DiskChanged: id != s.last.diskID, StateChanged: id != s.lastFull.diskID || memoryChanged}, nil
}

func (s *Sandbox) savedWhole() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.lastFull.pausedSince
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
func (s *Sandbox) flushDisk(life context.Context, keepOrder bool) (id string, ordered bool, err error) {
	flushed, err := s.host.Driver.FlushDisk(life, &isolationv1.FlushDiskRequest{Handle: s.record.GetHandle(), KeepOrder: keepOrder})
	if err != nil {
		s.endIfBroken(err)
		return "", false, err
	}
	c, mark := &s.changes, flushed.GetDiskMark()
	if onlyDaemon := c.settling && !s.memoryChanged(); mark == 0 || (mark != c.mark && !onlyDaemon) {
		c.diskID = rand.Text()
	}
	s.note(func(a *activity) { a.disk.sample(mark != c.mark, a) })
	c.mark, c.settling = mark, false
	return c.diskID, flushed.GetOrdered(), nil
}

// endIfBroken ends a sandbox that could never be snapshotted again. Once it has
// ended, its disk can be.
func (s *Sandbox) endIfBroken(err error) {
	if status.Code(err) == codes.DataLoss {
		go s.end(ending{reason: "the sandbox was stopped because its filesystem failed, as happens when the node's data disk refuses a write", diskDamaged: true})
	}
}
