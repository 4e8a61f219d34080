package sandbox

import (
	"context"
	"crypto/rand"
	"os"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/rpc"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	"github.com/coppice/coppice/services/node/internal/volume"
)

// ending is what is known of how a sandbox ended.
type ending struct {
	reason string
	// unseen says that it ended some time ago.
	unseen bool
	// diskMark is the driver's last mark of the disk, or zero if that is not known.
	diskMark uint64
	// diskDamaged says that writes to the disk were lost on their way.
	diskDamaged bool
}

// bootID changes whenever the host starts.
var bootID = sync.OnceValue(func() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(id))
})

// watch waits for the sandbox to end by itself.
func (s *Sandbox) watch() {
	for {
		result, err := s.host.Driver.Wait(s.life, &isolationv1.WaitRequest{Handle: s.record.GetHandle()})
		if err == nil {
			s.end(ending{reason: s.crashReason(result.GetDetail()), diskMark: result.GetDiskMark()})
		}
		if rpc.Sleep(s.life, time.Second) != nil {
			return
		}
	}
}

func (s *Sandbox) crashReason(detail string) string {
	if s.host.Cgroups.Group(s.id).OutOfMemory() {
		return "the sandbox ran out of memory and crashed"
	}
	if detail = strings.Join(strings.Fields(detail), " "); detail != "" {
		return "the sandbox crashed (" + detail + ")"
	}
	return "the sandbox crashed"
}

func (s *Sandbox) hostWasReset() bool {
	return s.record.GetBootId() != "" && s.record.GetBootId() != bootID()
}

// unseenEnding describes a sandbox that has ended while the node service was down.
func (s *Sandbox) unseenEnding() ending {
	if s.hostWasReset() {
		// Only a guest's own kernel has its writes reach the disk in order.
		return ending{reason: "the sandbox ended when its host lost power or was reset", unseen: true, diskDamaged: !s.host.Driver.GetGuestKernel()}
	}
	return ending{reason: s.crashReason("it ended while the node service was down"), unseen: true}
}

// Stop ends the sandbox, and keeps its disk.
func (s *Sandbox) Stop(reason string) { s.end(ending{reason: reason}) }

// end frees all that the sandbox has but its disk, which can still be salvaged.
func (s *Sandbox) end(how ending) {
	now := timestamppb.Now()
	s.endLife(status.Error(codes.FailedPrecondition, how.reason))
	s.busy.Lock()
	defer s.busy.Unlock()
	s.steering.Lock()
	defer s.steering.Unlock()
	if s.destroyed() {
		return
	}
	s.stopMeter()
	s.disconnect()
	s.tolerate("clean up after its end", s.host.stop(s.id))
	s.releaseRuntime()
	if s.Status().GetState() == ended {
		return
	}
	if how.diskMark == 0 || how.diskMark != s.changes.mark {
		s.changes.diskID = rand.Text()
	}
	// Once the record says that it has ended, a power cut no longer counts against the disk.
	if s.Status().GetRef() != nil && volume.Sync(s.files().Disk()) != nil {
		how.diskDamaged = true
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	if s.record.DiskDamaged = how.diskDamaged; !how.unseen {
		s.record.Sandbox.EndTime = now
	}
	s.tolerate("record its end", s.setStateLocked(ended, s.record.GetStep(), how.reason))
	s.host.Notify()
}

// captureEnded takes the disk of a sandbox that has ended, and says whether that is sound.
func (s *Sandbox) captureEnded(staged volume.Image, info *nodev1.SnapshotInfo) error {
	// This has been done before, but may have failed and left the disk mounted.
	if err := s.host.stop(s.id); err != nil {
		return err
	}
	info.DiskDamaged = s.record.GetDiskDamaged()
	if !s.host.Driver.GetGuestKernel() {
		// The host has unmounted it, so nothing but a failure leaves it unclean.
		clean, err := s.files().CleanlyUnmounted()
		if err != nil {
			return err
		}
		info.DiskDamaged = info.GetDiskDamaged() || !clean
	}
	if !info.GetDiskDamaged() {
		info.DiskId = s.changes.diskID
	}
	return s.files().SnapshotDisk(staged)
}

func (s *Sandbox) destroyed() bool {
	return status.Code(context.Cause(s.life)) == codes.Aborted
}
