package sandbox

import (
	"context"
	"os"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	"github.com/coppice/coppice/services/node/internal/volume"
)

// Capture writes the sandbox's disk, and if full its memory, as the image
// target, unless that exists. The sandbox stays running or paused.
func (s *Sandbox) Capture(target volume.Image, full bool) (*nodev1.SnapshotInfo, error) {
	s.busy.Lock()
	defer s.busy.Unlock()
	if target.Exists() {
		return target.Info()
	}
	state := s.Status().GetState()
	if salvage := state == ended && !full; s.life.Err() != nil && !salvage {
		return nil, context.Cause(s.life)
	}

	info := &nodev1.SnapshotInfo{
		GuestKernel:    s.record.GetGuestKernel(),
		Size:           s.record.GetSize(),
		TemplateDigest: s.record.GetTemplateDigest(),
	}
	capture := s.captureDisk
	if full {
		info.Compatibility, capture = s.host.Driver.Host.Key, s.captureFull
	}
	err := s.host.Volume.Build(target, func(staged volume.Image) error {
		if state == running {
			s.flush()
		}
		info.Time = timestamppb.Now()
		if err := capture(staged, state); err != nil {
			return err
		}
		return staged.WriteInfo(info)
	})
	if status.Code(err) == codes.DataLoss {
		// It could never be snapshotted again. Once it has ended, its disk can be.
		go s.end("the sandbox was stopped because its filesystem failed, as happens when the node's data disk refuses a write")
	}
	return info, s.explain(err)
}

func (s *Sandbox) captureDisk(staged volume.Image, state nodev1.SandboxState) error {
	if state != ended {
		if _, err := s.host.Driver.FlushDisk(s.life, &isolationv1.FlushDiskRequest{Handle: s.record.GetHandle()}); err != nil {
			return err
		}
	}
	return volume.Clone(s.host.Volume.SandboxDisk(s.id), staged.Disk())
}

// captureFull takes memory and disk in one pause. Syncing them comes after it.
func (s *Sandbox) captureFull(staged volume.Image, state nodev1.SandboxState) error {
	if err := os.Mkdir(staged.Memory(), 0o750); err != nil {
		return err
	}
	if state == running {
		defer func() {
			if thawErr := s.thaw(); thawErr != nil {
				s.tolerate("record its pause", s.setState(paused, s.record.GetStep(), "it could not be resumed after a snapshot: "+status.Convert(thawErr).Message()))
			}
		}()
	}
	if err := s.freeze(); err != nil {
		return err
	}
	// A checkpoint ends the guest's connection, but the host's end may not notice.
	s.channel.Drop()
	request := &isolationv1.CheckpointRequest{Handle: s.record.GetHandle(), CheckpointDir: staged.Memory()}
	if _, err := s.host.Driver.Checkpoint(s.life, request); err != nil {
		return err
	}
	return volume.Clone(s.host.Volume.SandboxDisk(s.id), staged.Disk())
}
