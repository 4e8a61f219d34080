package server

import (
	"context"
	"time"

	"github.com/docker/go-units"

	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/services/node/internal/sandbox"
)

const (
	// fillRate, in bytes a second, is about the fastest that guests fill a volume.
	fillRate = 2 * units.GiB
	// The volume is looked at more often the less of it is free.
	minLookEvery, maxLookEvery = 50 * time.Millisecond, 10 * time.Second
	// maxGrowth is how much a disk may grow into the reserve before it is paused.
	// That leaves its owner room to run the commands that clean up.
	maxGrowth = 32 * units.MiB

	pausedForSpace = "the node's data disk is full, and the session was writing to it: kill the writer and delete files, sessions or snapshots"
)

// GuardSpace pauses the sandboxes that write into the volume's reserve, until ctx
// ends. Disks are sparse, so together they can outgrow the volume, and a write that
// it refused would break the filesystem of whichever guest made it.
func (s *Server) GuardSpace(ctx context.Context) {
	reserve := uint64(s.host.Config.MinFreeDisk)
	// sizes holds each disk's size when the volume was last seen with room.
	sizes := map[*sandbox.Sandbox]uint64{}
	for wait := time.Duration(0); rpc.Sleep(ctx, wait) == nil; {
		_, free, err := s.host.Volume.Space()
		wait = time.Duration(float64(free-min(free, reserve)) / fillRate * float64(time.Second))
		wait = min(max(wait, minLookEvery), maxLookEvery)

		before := sizes
		sizes = map[*sandbox.Sandbox]uint64{}
		for _, one := range s.roster.all() {
			size := one.DiskUsage()
			was, known := before[one]
			if sizes[one] = size; !known || free >= reserve || err != nil {
				continue
			}
			if size <= was+min(maxGrowth, free/16) || !one.Hold(pausedForSpace) {
				sizes[one] = min(was, size)
			}
		}
	}
}
