package sandbox

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"os"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/telemetry"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	"github.com/coppice/coppice/services/node/internal/volume"
)

// Capture writes a snapshot to target, unless target exists. It saves the disk, and also
// the memory if full is set. The sandbox stays running or paused. If it has ended, only
// its disk can be captured.
func (s *Sandbox) Capture(caller context.Context, target volume.Image, full bool) (*nodev1.SnapshotInfo, error) {
	return s.captureOnce(caller, target, captureOptions{full: full})
}

// CaptureWithDraft takes a full snapshot, and adds its parts to draft as they are written. The
// draft may stay incomplete even if the snapshot succeeds.
func (s *Sandbox) CaptureWithDraft(caller context.Context, target volume.Image, draft *volume.Draft) (*nodev1.SnapshotInfo, error) {
	return s.captureOnce(caller, target, captureOptions{full: true, draft: draft})
}

// DraftSpec describes a sandbox that is restored from a draft of this one.
func (s *Sandbox) DraftSpec(draft *volume.Draft) Spec {
	return Spec{
		Size: s.Size(), TemplateDigest: s.record.GetTemplateDigest(), GuestKernel: s.record.GetGuestKernel(),
		Runtime: s.RuntimeDigest(), Compatibility: s.record.GetCompatibility(),
		From: draft.Image, WithMemory: true, AwaitDisk: draft.AwaitDisk, AwaitMemory: draft.AwaitMemory,
	}
}

type captureOptions struct {
	full bool
	// tickID is empty if a scheduler has asked for the snapshot.
	tickID string
	draft  *volume.Draft
}

func (s *Sandbox) captureOnce(caller context.Context, target volume.Image, options captureOptions) (*nodev1.SnapshotInfo, error) {
	s.opMu.Lock()
	defer s.opMu.Unlock()
	if target.Exists() {
		return target.Info()
	}
	return s.capture(caller, target, options)
}

// capture needs opMu.
func (s *Sandbox) capture(caller context.Context, target volume.Image, options captureOptions) (*nodev1.SnapshotInfo, error) {
	state, full := s.State(), options.full
	if salvage := state == ended && !full; s.lifetime.Err() != nil && !salvage {
		return nil, context.Cause(s.lifetime)
	}

	info := &nodev1.SnapshotInfo{
		GuestKernel:     s.record.GetGuestKernel(),
		Size:            s.Size(),
		TemplateDigest:  s.record.GetTemplateDigest(),
		VolumeId:        s.host.Volume.ID,
		OfPausedSandbox: state == paused,
	}
	capture := s.captureDisk
	if full {
		capture = func(ctx context.Context, staged volume.Image, info *nodev1.SnapshotInfo, state nodev1.SandboxState) error {
			return s.captureFull(ctx, staged, info, state, options.draft)
		}
		info.Compatibility = s.record.GetCompatibility()
		info.RuntimeDigest, info.Processor = s.RuntimeDigest(), s.host.Driver.Runtime.GetProcessor()
	}
	err := s.host.Volume.Build(target, func(staged volume.Image) error {
		if !full {
			s.flushGuest(&guestv1.FlushRequest{})
		} else if obstacle := s.flushForCheckpoint(); obstacle != "" {
			return asMemoryError(status.Error(codes.FailedPrecondition, obstacle), false)
		}
		// A fence prevents or interrupts the flush, so the snapshot could lack acknowledged writes.
		if s.blockedByFence() {
			return errFenced
		}
		info.Time = timestamppb.Now()
		if err := capture(s.operationContext(caller), staged, info, state); err != nil {
			return err
		}
		if digest := info.GetRuntimeDigest(); digest != "" {
			if err := s.host.Volume.CloneRuntime(s.host.Runtimes.Image(digest), staged); err != nil {
				return err
			}
		}
		return staged.WriteInfo(info)
	})
	if err != nil {
		return nil, s.explain(err)
	}
	s.markSnapshot(snapshotMark{image: target, diskID: info.GetDiskId(), stillPaused: state == paused}, full)
	if state != running {
		s.recordSaved(options.tickID)
	}
	if full {
		s.updateActivity(func(a *activity) { a.fullSnapshotTaken(info.GetPause().AsDuration()) })
	}
	return info, nil
}

// CopyDisk copies the sandbox's current disk to target. Unlike Capture, it does not count as
// a snapshot, so Changes still reports everything written since the last snapshot.
func (s *Sandbox) CopyDisk(caller context.Context, target volume.Image) (*nodev1.SnapshotInfo, error) {
	s.opMu.Lock()
	defer s.opMu.Unlock()
	if s.lifetime.Err() != nil {
		return nil, context.Cause(s.lifetime)
	}
	s.flushGuest(&guestv1.FlushRequest{})
	if s.blockedByFence() {
		return nil, errFenced
	}
	info := &nodev1.SnapshotInfo{GuestKernel: s.record.GetGuestKernel(), Size: s.Size()}
	return info, s.explain(s.captureDisk(s.operationContext(caller), target, info, s.State()))
}

// captureDisk snapshots the disk without pausing the guest.
func (s *Sandbox) captureDisk(ctx context.Context, staged volume.Image, info *nodev1.SnapshotInfo, state nodev1.SandboxState) (err error) {
	if state == ended {
		return s.salvageDisk(staged, info)
	}
	take := s.host.Volume.SnapshotDisk
	var ordered bool
	if info.DiskId, ordered, err = s.flushDisk(ctx, state == running); err != nil {
		return err
	}
	if state != running {
		return take(s.image(), staged)
	}
	if !ordered {
		take = s.host.Volume.CloneDisk
	}
	err = take(s.image(), staged)
	// The snapshot may or may not hold a write made since the flush, so it matches no other disk.
	if after, _, _ := s.flushDisk(ctx, false); after != info.GetDiskId() {
		info.DiskId = rand.Text()
	}
	return err
}

// captureFull saves memory and disk in one pause. The files are synced after the pause.
func (s *Sandbox) captureFull(ctx context.Context, staged volume.Image, info *nodev1.SnapshotInfo, state nodev1.SandboxState, draft *volume.Draft) (err error) {
	if err := os.Mkdir(staged.Memory(), 0o750); err != nil {
		return err
	}
	if state == running {
		// Flushing before the pause leaves less to flush during it.
		if _, _, err := s.flushDisk(ctx, false); err != nil {
			return err
		}
	}
	s.freezeMu.Lock()
	defer s.freezeMu.Unlock()
	if s.State() == running {
		began := time.Now()
		defer func() {
			if thawErr := s.thaw(ctx); thawErr != nil {
				reason := "it could not be resumed after a snapshot: " + status.Convert(thawErr).Message()
				s.warnOnError("record the sandbox's pause", s.setState(paused, s.record.GetStep(), reason))
			}
			info.Pause = durationpb.New(time.Since(began))
		}()
	}
	if err := s.freeze(ctx); err != nil {
		return asMemoryError(err, true)
	}
	return s.saveFrozen(ctx, staged, info, draft)
}

// saveFrozen snapshots the disk while the driver writes the memory. A checkpoint seldom writes to
// the disk, and if it has, the disk's snapshot is taken again.
func (s *Sandbox) saveFrozen(ctx context.Context, staged volume.Image, info *nodev1.SnapshotInfo, draft *volume.Draft) (err error) {
	if info.DiskId, _, err = s.flushDisk(ctx, false); err != nil {
		return err
	}
	snapshotDisk := func() error {
		return telemetry.Step(ctx, "snapshot the disk", func() error { return s.host.Volume.SnapshotDisk(s.image(), staged) })
	}
	var disk errgroup.Group
	disk.Go(func() error {
		err := snapshotDisk()
		if err == nil {
			s.warnOnError("add a disk to a draft", draft.AddDisk(staged, info.GetDiskId()))
		}
		return err
	})
	err = s.checkpoint(ctx, staged)
	if err = cmp.Or(err, disk.Wait()); err != nil {
		return err
	}
	before := info.GetDiskId()
	if info.DiskId, _, err = s.flushDisk(ctx, false); err != nil {
		return err
	}
	if info.GetDiskId() == before {
		s.warnOnError("add memory to a draft", draft.AddMemory(staged))
		return nil
	}
	if err := s.host.Volume.RemoveDisk(staged); err != nil {
		return err
	}
	return snapshotDisk()
}

func (s *Sandbox) checkpoint(ctx context.Context, staged volume.Image) error {
	// A checkpoint ends the guest's connection, but the host's end may not notice.
	s.channel.Drop()
	request := &isolationv1.CheckpointRequest{Handle: s.record.GetHandle(), CheckpointDir: staged.Memory()}
	if _, err := s.host.Driver.Checkpoint(ctx, request); err != nil {
		s.endOnDataLoss(err)
		return asMemoryError(err, false)
	}
	return nil
}

// salvageDisk snapshots the disk of a sandbox that has ended, and records whether it is damaged.
func (s *Sandbox) salvageDisk(staged volume.Image, info *nodev1.SnapshotInfo) error {
	// The cleanup at the sandbox's end may have failed and left the disk mounted.
	if err := s.host.release(s.id); err != nil {
		return err
	}
	info.DiskDamaged = s.record.GetDiskDamaged()
	if !s.host.Driver.GetGuestKernel() {
		// The host has unmounted the filesystem, so it is unclean only if something failed.
		clean, err := s.image().CleanlyUnmounted()
		if err != nil {
			return err
		}
		info.DiskDamaged = info.GetDiskDamaged() || !clean
	}
	if !info.GetDiskDamaged() {
		info.DiskId = s.disk.id
	}
	return s.host.Volume.SnapshotDisk(s.image(), staged)
}

// CaptureWithFallback takes a full snapshot, or a disk snapshot if the memory cannot be
// saved. In that case it also returns the reason.
func (s *Sandbox) CaptureWithFallback(caller context.Context, target volume.Image) (_ *nodev1.SnapshotInfo, reason string, _ error) {
	var failure memoryError
	// Try twice, so that a transient failure does not cost the session its processes.
	for range 2 {
		if info, err := s.Capture(caller, target, true); !errors.As(err, &failure) {
			return info, "", err
		}
	}
	reason = failure.cause.Message()
	slog.Warn("taking a sandbox's disk without its memory", "sandbox", s.id, "error", reason)
	if failure.freezeFailed {
		// Otherwise the guest could keep writing after the snapshot.
		s.Stop("the sandbox was stopped because it could not be frozen: " + reason)
	}
	info, err := s.Capture(caller, target, false)
	return info, reason, err
}

// memoryError means that a sandbox's memory could not be saved, but its disk still can be.
type memoryError struct {
	cause        *status.Status
	freezeFailed bool
}

// asMemoryError wraps a driver's error, unless it concerns the disk or only this one call.
func asMemoryError(err error, freezeFailed bool) error {
	switch status.Code(err) {
	case codes.FailedPrecondition, codes.ResourceExhausted, codes.Internal, codes.Unknown:
		return memoryError{status.Convert(err), freezeFailed}
	default:
		return err
	}
}

func (e memoryError) Error() string { return e.GRPCStatus().Message() }

func (e memoryError) GRPCStatus() *status.Status {
	return status.New(e.cause.Code(), e.cause.Message()+"; a suspend or a fork with --disk-only keeps the files without the processes")
}
