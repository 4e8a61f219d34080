package registry

import (
	"math"
	"runtime"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/sizes"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/node/internal/volume"
)

// MeasureCapacity returns the host's CPUs and memory, and the size of its volume.
func MeasureCapacity(vol *volume.Volume) (*coppicev1.Size, error) {
	var system unix.Sysinfo_t
	if err := unix.Sysinfo(&system); err != nil {
		return nil, err
	}
	space, err := vol.Space()
	return &coppicev1.Size{Cpus: uint32(runtime.NumCPU()), MemoryBytes: system.Totalram * uint64(system.Unit), DiskBytes: space.Size}, err
}

// Capacity is what the host physically has.
func (r *Registry) Capacity() *coppicev1.Size {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.capacity
}

// SetDiskCapacity updates the size of the volume, which can grow while the node runs.
func (r *Registry) SetDiskCapacity(bytes uint64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.capacity = &coppicev1.Size{Cpus: r.capacity.GetCpus(), MemoryBytes: r.capacity.GetMemoryBytes(), DiskBytes: bytes}
}

// Limit is the most that may be allocated to sessions: the capacity with overcommit.
func (r *Registry) Limit() *coppicev1.Size { return r.overcommit(r.Capacity()) }

func (r *Registry) overcommit(capacity *coppicev1.Size) *coppicev1.Size {
	settings := &r.host.Config
	return &coppicev1.Size{
		Cpus:        uint32(min(float64(capacity.GetCpus())*settings.CPUOvercommit, math.MaxInt32)),
		MemoryBytes: uint64(min(float64(capacity.GetMemoryBytes())*settings.MemoryOvercommit, math.MaxInt64)),
		DiskBytes:   uint64(min(float64(capacity.GetDiskBytes())*settings.DiskOvercommit, math.MaxInt64)),
	}
}

// Allocated is the total size of the sessions on the node.
func (r *Registry) Allocated() *coppicev1.Size {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.allocatedExceptLocked(nil)
}

func (r *Registry) allocatedExceptLocked(except *session) *coppicev1.Size {
	total := &coppicev1.Size{}
	for _, sess := range r.sessions {
		if sess != except && len(sess.slots) > 0 {
			total = sizes.Sum(total, sess.allocated())
		}
	}
	return total
}

// allocated counts only the larger of a sandbox and its replacement, because only one of them runs.
func (s *session) allocated() (size *coppicev1.Size) {
	for _, slot := range s.slots {
		size = sizes.Max(size, slot.size)
	}
	return size
}

// checkCapacityLocked refuses a sandbox that would take the node over its limit. It allows a
// replacement that is no larger than what the session already has, even on a full node.
func (r *Registry) checkCapacityLocked(sess *session, size *coppicev1.Size) error {
	current := sess.allocated()
	total := sizes.Sum(r.allocatedExceptLocked(sess), sizes.Max(current, size))
	if resource := sizes.Excess(total, r.overcommit(r.capacity)); resource != "" && sizes.Excess(size, current) != "" {
		return status.Errorf(codes.ResourceExhausted, "the node's %s is all promised to sessions: suspend or delete some, or ask for less", resource)
	}
	return nil
}
