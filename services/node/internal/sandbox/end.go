package sandbox

import (
	"context"
	"crypto/rand"
	"errors"
	"os"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/rpc"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
	"github.com/coppice/coppice/services/node/internal/volume"
)

var errDestroyed = status.Error(codes.Aborted, "the sandbox was destroyed")

// Destroy interrupts the operation in progress, and removes the sandbox and its disk. It
// can be called again after a failure.
func (s *Sandbox) Destroy() error {
	s.endLifetime(errDestroyed)
	s.opMu.Lock()
	defer s.opMu.Unlock()
	s.freezeMu.Lock()
	defer s.freezeMu.Unlock()
	s.takeFinalReading()
	s.disconnect()
	s.mu.Lock()
	s.destroyed = true
	s.mu.Unlock()
	defer s.releaseRuntime()
	return s.host.remove(s.id)
}

// Discard is Destroy for a caller that cannot handle a failure. Whatever cannot be freed now
// is removed when the node service next starts.
func (s *Sandbox) Discard() { s.warnOnError("remove a sandbox", s.Destroy()) }

// Stop ends the sandbox, and keeps its disk.
func (s *Sandbox) Stop(reason string) { s.end(exit{reason: reason}) }

// exit describes how a sandbox ended.
type exit struct {
	reason string
	// timeUnknown is true if the sandbox ended while the node service was down.
	timeUnknown bool
	// diskMark is the driver's last mark of the disk, or zero if it is unknown.
	diskMark uint64
	// diskDamaged is true if some writes never reached the disk.
	diskDamaged bool
}

// end frees all of the sandbox's resources except its disk, which can still be captured.
func (s *Sandbox) end(how exit) {
	now := timestamppb.Now()
	s.endLifetime(status.Error(codes.FailedPrecondition, how.reason))
	s.opMu.Lock()
	defer s.opMu.Unlock()
	s.freezeMu.Lock()
	defer s.freezeMu.Unlock()
	// Destroy may have finished, or may still be waiting for opMu.
	if s.destroyed || errors.Is(context.Cause(s.lifetime), errDestroyed) {
		return
	}
	s.takeFinalReading()
	s.disconnect()
	s.warnOnError("clean up after the sandbox ended", s.host.release(s.id))
	s.releaseRuntime()
	if s.State() == ended {
		return
	}
	if how.diskMark == 0 || how.diskMark != s.disk.mark {
		s.disk.id = rand.Text()
	}
	// Sync the disk first. Once the record says "ended", the disk is trusted even after a power cut.
	if s.Ref() != nil && volume.Sync(s.image().Disk()) != nil {
		how.diskDamaged = true
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	if s.record.DiskDamaged = how.diskDamaged; !how.timeUnknown {
		s.record.Sandbox.EndTime = now
	}
	s.warnOnError("record the sandbox's end", s.setStateLocked(ended, s.record.GetStep(), how.reason))
	s.host.RequestReport()
}

// watchForCrash ends the sandbox when the driver reports that its guest has exited.
func (s *Sandbox) watchForCrash() {
	for {
		result, err := s.host.Driver.Wait(s.lifetime, &isolationv1.WaitRequest{Handle: s.record.GetHandle()})
		if err == nil {
			s.end(exit{reason: s.crashReason(result.GetDetail()), diskMark: result.GetDiskMark()})
		}
		if rpc.Sleep(s.lifetime, time.Second) != nil {
			return
		}
	}
}

func (s *Sandbox) crashReason(detail string) string {
	if s.host.Cgroups.OutOfMemory(s.id) {
		return "the sandbox ran out of memory and crashed"
	}
	if detail = strings.Join(strings.Fields(detail), " "); detail != "" {
		return "the sandbox crashed (" + detail + ")"
	}
	return "the sandbox crashed"
}

// endOnDataLoss ends a sandbox whose filesystem has failed. It can never be snapshotted
// again while it runs, but its disk can be salvaged once it has ended.
func (s *Sandbox) endOnDataLoss(err error) {
	if status.Code(err) == codes.DataLoss {
		go s.end(exit{reason: "the sandbox was stopped because its filesystem failed, as happens when the node's data disk refuses a write", diskDamaged: true})
	}
}

// bootID changes whenever the host boots.
var bootID = sync.OnceValue(func() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(id))
})

// hostRebooted is false for a record without a boot id, which the last release did not write.
func (s *Sandbox) hostRebooted() bool {
	return s.record.GetBootId() != "" && s.record.GetBootId() != bootID()
}

// unobservedExit describes a sandbox that ended while the node service was down.
func (s *Sandbox) unobservedExit() exit {
	if s.hostRebooted() {
		// Writes reach the disk in order only if the guest has its own kernel.
		return exit{reason: "the sandbox ended when its host lost power or was reset", timeUnknown: true, diskDamaged: !s.host.Driver.GetGuestKernel()}
	}
	return exit{reason: s.crashReason("it ended while the node service was down"), timeUnknown: true}
}

// release frees all of a sandbox's resources except its disk. It tries each even if one fails.
func (h *Host) release(id string) error {
	_, err := h.Driver.Destroy(context.Background(), &isolationv1.DestroyRequest{SandboxId: id})
	if err = errors.Join(err, h.Cgroups.Remove(id), h.Network.Remove(id)); err != nil {
		return err
	}
	return os.RemoveAll(h.runDir(id))
}

// remove frees all of a sandbox's resources, including its disk and its record.
func (h *Host) remove(id string) error {
	if err := h.release(id); err != nil {
		return err
	}
	return h.Volume.RemoveSandbox(id)
}
