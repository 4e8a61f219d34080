package sandbox

import (
	"cmp"
	"context"
	"crypto/rand"

	"github.com/coppice/coppice/internal/filename"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	"github.com/coppice/coppice/services/node/internal/volume"
)

// diskVersion identifies the contents of a sandbox's disk. The zero value, which an adopted
// sandbox has, matches no snapshot.
type diskVersion struct {
	// id stays the same for as long as the driver reports the same mark.
	id   string
	mark uint64
	// justBooted is true until the first flush of a guest that started without session
	// processes. What its daemon writes while booting, such as the host name, is not a change.
	justBooted bool
	// quietPeriod is the value of Sandbox.quietPeriod at the last flush.
	quietPeriod uint64
}

func initialDiskVersion(spec Spec, mark uint64) diskVersion {
	return diskVersion{id: cmp.Or(spec.DiskID, rand.Text()), mark: mark, justBooted: !spec.WithMemory || spec.DiskID == ""}
}

// snapshotMark identifies a snapshot and the version of the disk in it.
type snapshotMark struct {
	image  volume.Image
	diskID string
	// stillPaused is true if the sandbox has not run since the snapshot was taken.
	stillPaused bool
}

// markSnapshot remembers a new snapshot, or the image that the sandbox started from.
func (s *Sandbox) markSnapshot(snapshot snapshotMark, full bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.lastSnapshot = snapshot; full {
		s.lastFullSnapshot = snapshot
	}
}

// SetOrigin names the snapshot whose draft the sandbox was started from. Call it before Bind.
func (s *Sandbox) SetOrigin(snapshot volume.Image, diskID string) {
	s.opMu.Lock()
	defer s.opMu.Unlock()
	s.disk = initialDiskVersion(Spec{WithMemory: true, DiskID: diskID}, s.disk.mark)
	s.markSnapshot(snapshotMark{image: snapshot, diskID: diskID}, true)
}

// recordSaved records that a snapshot holds the disk of a sandbox that has not run since.
// tickID is empty unless that snapshot is a tick.
func (s *Sandbox) recordSaved(tickID string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if tickID == "" || !s.record.GetSandbox().GetSaved() {
		s.record.Sandbox.SavedByTickId = tickID
	}
	s.record.Sandbox.Saved = true
	s.warnOnError("record the sandbox's snapshot", s.saveLocked())
}

// ForgetSnapshots stops Changes from comparing with a deleted snapshot. deleted is the
// directory of one snapshot, or of all the snapshots of a session.
func (s *Sandbox) ForgetSnapshots(deleted volume.Image) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, snapshot := range []*snapshotMark{&s.lastSnapshot, &s.lastFullSnapshot} {
		if filename.Within(string(snapshot.image), string(deleted)) {
			*snapshot = snapshotMark{}
		}
	}
}

// Changes reports whether a new snapshot would differ from the last one.
func (s *Sandbox) Changes() (*nodev1.GetChangesResponse, error) {
	s.opMu.Lock()
	defer s.opMu.Unlock()
	if s.lifetime.Err() != nil {
		return nil, context.Cause(s.lifetime)
	}
	if s.pausedSinceFullSnapshot() {
		return &nodev1.GetChangesResponse{DiskId: s.disk.id}, nil
	}
	// Do not wake a guest that has had no process and no call since the last flush.
	if period := s.quietPeriod(); period == 0 || period != s.disk.quietPeriod {
		s.flushGuest(&guestv1.FlushRequest{})
		period = s.quietPeriod()
		if _, _, err := s.flushDisk(s.lifetime, false); err != nil {
			return nil, s.explain(err)
		}
		s.disk.quietPeriod = period
	}
	id, memoryChanged := s.disk.id, s.memoryChanged()
	s.mu.Lock()
	defer s.mu.Unlock()
	return &nodev1.GetChangesResponse{
		DiskId:       id,
		DiskChanged:  id != s.lastSnapshot.diskID || s.holdsFreedSpace(s.lastSnapshot.image),
		StateChanged: id != s.lastFullSnapshot.diskID || memoryChanged,
	}, nil
}

// holdsFreedSpace reports whether a snapshot still takes much space that the live disk has given
// back. ext4 discards a deleted file's blocks in the background, after the flush, and a discard does
// not count as a write. Without a newer snapshot, this one would stay the head and keep that space.
func (s *Sandbox) holdsFreedSpace(snapshot volume.Image) bool {
	const worthASnapshot = 16 << 20
	held, _ := snapshot.DiskUsage()
	live, _ := s.DiskUsage()
	return held > live+worthASnapshot
}

func (s *Sandbox) pausedSinceFullSnapshot() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.lastFullSnapshot.stillPaused
}

// FlushBootWrites flushes what the guest daemon wrote while it booted and was bound, so that
// the disk keeps the id of the snapshot it came from. Call it before the sandbox takes calls.
func (s *Sandbox) FlushBootWrites() {
	if s.disk.justBooted {
		_, err := s.Changes()
		s.warnOnError("flush the sandbox's disk", err)
	}
}

// flushDisk writes the host's caches to the disk image, and returns the disk's id.
func (s *Sandbox) flushDisk(ctx context.Context, keepOrder bool) (id string, ordered bool, err error) {
	flushed, err := s.host.Driver.FlushDisk(ctx, &isolationv1.FlushDiskRequest{Handle: s.record.GetHandle(), KeepOrder: keepOrder})
	if err != nil {
		s.endOnDataLoss(err)
		return "", false, err
	}
	disk, mark := &s.disk, flushed.GetDiskMark()
	if onlyDaemonWrote := disk.justBooted && !s.memoryChanged(); mark == 0 || (mark != disk.mark && !onlyDaemonWrote) {
		disk.id = rand.Text()
	}
	s.updateActivity(func(a *activity) { a.diskWrites.sample(mark != disk.mark, a) })
	disk.mark, disk.justBooted = mark, false
	return disk.id, flushed.GetOrdered(), nil
}
