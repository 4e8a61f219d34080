package volume

import (
	"strings"
	"syscall"

	"github.com/docker/go-units"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const (
	fullDiskAdvice = "delete sessions or snapshots, or give the node's data disk more space"
	// exhaustedBelow is the free space below which any write may fail.
	exhaustedBelow = 16 * units.MiB
)

// Space describes how full a volume is, in bytes.
type Space struct {
	Size, Used, Free uint64
	// Reserve is the free space below which the node refuses new work.
	Reserve uint64
}

// Below reports whether the free space is less than the reserve plus a share of the usable space.
func (s Space) Below(share float64) bool {
	return s.Free < s.Reserve+uint64(share*float64(s.Used+s.Free))
}

// Space measures how full the volume is.
func (v *Volume) Space() (Space, error) {
	size, used, free, err := v.fs.Usage()
	return Space{Size: size, Used: used, Free: free, Reserve: v.reserve}, err
}

// Reclaim frees the space of deleted snapshots now. Otherwise that takes up to a minute.
func (v *Volume) Reclaim() error { return v.fs.Reclaim() }

// CheckFreeSpace fails if the free space is below the reserve. Callers use it to refuse new
// work, which leaves the remaining space to the running sandboxes.
func (v *Volume) CheckFreeSpace() error {
	space, err := v.Space()
	if err == nil && space.Below(0) {
		return status.Errorf(codes.ResourceExhausted, "the node's data disk is full (%s free, and it keeps %s in reserve): %s",
			units.BytesSize(float64(space.Free)), units.BytesSize(float64(v.reserve)), fullDiskAdvice)
	}
	return err
}

// ExplainFullDisk replaces err with a clear error if a full disk caused it. Drivers and
// external programs report ENOSPC only as text, or not at all.
func (v *Volume) ExplainFullDisk(err error) error {
	if err == nil {
		return nil
	}
	space, spaceErr := v.Space()
	probablyFull := status.Code(err) == codes.Unknown && spaceErr == nil && space.Free < exhaustedBelow
	if probablyFull || strings.Contains(strings.ToLower(err.Error()), syscall.ENOSPC.Error()) {
		return status.Error(codes.ResourceExhausted, "the node's data disk is full: "+fullDiskAdvice)
	}
	return err
}
