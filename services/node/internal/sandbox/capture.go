package sandbox

import (
	"context"
	"crypto/rand"
	"os"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/telemetry"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	"github.com/coppice/coppice/services/node/internal/volume"
)

// Capture writes the sandbox's disk, and if full its memory, as the image
// target, unless that exists. The sandbox stays running or paused.
func (s *Sandbox) Capture(caller context.Context, target volume.Image, full bool) (*nodev1.SnapshotInfo, error) {
	s.busy.Lock()
	defer s.busy.Unlock()
	if target.Exists() {
		return target.Info()
	}
	state := s.Status().GetState()
	if s.heldByFence() {
		return nil, errFenced
	}
	if salvage := state == ended && !full; s.life.Err() != nil && !salvage {
		return nil, context.Cause(s.life)
	}

	info := &nodev1.SnapshotInfo{
		GuestKernel:    s.record.GetGuestKernel(),
		Size:           s.record.GetSize(),
		TemplateDigest: s.record.GetTemplateDigest(),
		VolumeId:       s.host.Volume.ID,
	}
	capture := s.captureDisk
	if full {
		info.Compatibility, capture = s.record.GetCompatibility(), s.captureFull
		info.RuntimeDigest, info.Processor = s.RuntimeDigest(), s.host.Driver.Runtime.GetProcessor()
		if len(info.GetCompatibility()) == 0 {
			info.Compatibility = s.host.Driver.Host.Key
		}
	}
	err := s.host.Volume.Build(target, func(staged volume.Image) error {
		if !full {
			s.flush()
		} else if obstacle := s.flushForCheckpoint(); obstacle != "" {
			return asMemoryError(status.Error(codes.FailedPrecondition, obstacle), false)
		}
		info.Time = timestamppb.Now()
		if err := capture(s.lifeFor(caller), staged, info, state); err != nil {
			return err
		}
		if digest := info.GetRuntimeDigest(); digest != "" {
			if err := s.host.Runtimes.Image(digest).CloneRuntime(staged); err != nil {
				return err
			}
		}
		return staged.WriteInfo(info)
	})
	if err != nil {
		return nil, s.explain(err)
	}
	s.noteSaved(saved{image: target, diskID: info.GetDiskId(), pausedSince: state == paused}, full)
	if state != running {
		s.noteAllSaved()
	}
	if full {
		s.noteFullSnapshot(info.GetPause().AsDuration())
	}
	return info, nil
}

func (s *Sandbox) captureDisk(life context.Context, staged volume.Image, info *nodev1.SnapshotInfo, state nodev1.SandboxState) (err error) {
	if state == ended {
		return s.captureEnded(staged, info)
	}
	take := s.files().SnapshotDisk
	var ordered bool
	if info.DiskId, ordered, err = s.flushDisk(life, state == running); err != nil {
		return err
	}
	if state != running {
		return take(staged)
	}
	if !ordered {
		take = s.files().CloneDisk
	}
	err = take(staged)
	// A write since the flush may be in it or not, and then it is like no other.
	if after, _, _ := s.flushDisk(life, false); after != info.GetDiskId() {
		info.DiskId = rand.Text()
	}
	return err
}

// captureFull takes memory and disk in one pause. Syncing them comes after it.
func (s *Sandbox) captureFull(life context.Context, staged volume.Image, info *nodev1.SnapshotInfo, state nodev1.SandboxState) (err error) {
	if err := os.Mkdir(staged.Memory(), 0o750); err != nil {
		return err
	}
	if state == running {
		// What is written now does not lengthen the pause.
		if _, _, err := s.flushDisk(life, false); err != nil {
			return err
		}
	}
	s.steering.Lock()
	defer s.steering.Unlock()
	if s.Status().GetState() == running {
		began := time.Now()
		defer func() {
			if thawErr := s.thaw(life); thawErr != nil {
				s.tolerate("record its pause", s.setState(paused, s.record.GetStep(), "it could not be resumed after a snapshot: "+status.Convert(thawErr).Message()))
			}
			info.Pause = durationpb.New(time.Since(began))
		}()
	}
	if err := s.freeze(life); err != nil {
		return asMemoryError(err, true)
	}
	// A checkpoint ends the guest's connection, but the host's end may not notice.
	s.channel.Drop()
	request := &isolationv1.CheckpointRequest{Handle: s.record.GetHandle(), CheckpointDir: staged.Memory()}
	if _, err := s.host.Driver.Checkpoint(life, request); err != nil {
		s.endIfBroken(err)
		return asMemoryError(err, false)
	}
	if info.DiskId, _, err = s.flushDisk(life, false); err != nil {
		return err
	}
	return telemetry.Step(life, "snapshot the disk", func() error { return s.files().SnapshotDisk(staged) })
}
