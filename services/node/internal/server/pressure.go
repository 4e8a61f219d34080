package server

import (
	"context"
	"log/slog"
	"maps"
	"time"

	"github.com/docker/go-units"

	"github.com/coppice/coppice/internal/rpc"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	"github.com/coppice/coppice/services/node/internal/sandbox"
	"github.com/coppice/coppice/services/node/internal/volume"
)

// As a volume fills, its history is thinned and then thinned harder. At the reserve
// new work is refused, and at the floor writers are paused.
const (
	// These are shares of the volume, over the reserve.
	highPressure, criticalPressure = 0.1, 0.025
	// floorShare is of the reserve.
	floorShare = 0.75
)

const (
	// fillRate, in bytes a second, is about the fastest that guests fill a volume.
	fillRate = 2 * units.GiB
	// The volume is looked at more often the less of it is free.
	minLookEvery, maxLookEvery = 50 * time.Millisecond, 10 * time.Second
	reclaimEvery               = 2 * time.Second
	// maxGrowth is how much a disk may grow below the floor before it is paused.
	// That leaves its owner room to run the commands that clean up.
	maxGrowth = 32 * units.MiB

	pausedForSpace = "the node's data disk is full, and the session was writing to it: kill the writer and delete files, sessions or snapshots"
)

func pressureOn(space volume.Space) nodev1.Pressure {
	switch {
	case space.Below(criticalPressure):
		return nodev1.Pressure_PRESSURE_CRITICAL
	case space.Below(highPressure):
		return nodev1.Pressure_PRESSURE_HIGH
	default:
		return nodev1.Pressure_PRESSURE_UNSPECIFIED
	}
}

// ReclaimSpace hurries the freeing of deleted snapshots under pressure, until ctx ends.
func (s *Server) ReclaimSpace(ctx context.Context) {
	for rpc.Sleep(ctx, reclaimEvery) == nil {
		if space, err := s.host.Volume.Space(); err == nil && space.Below(highPressure) {
			if err := s.host.Volume.Reclaim(); err != nil {
				slog.Warn("could not reclaim space", "error", err)
			}
		}
	}
}

// GuardSpace pauses the sandboxes that write below the volume's floor, until ctx
// ends. Disks are sparse, so together they can outgrow the volume, and a write that
// it refused would break the filesystem of whichever guest made it.
func (s *Server) GuardSpace(ctx context.Context) {
	floor := uint64(floorShare * float64(s.host.Config.MinFreeDisk))
	// Growth counts from roomy, and other loss of space from recent.
	var roomy, recent census
	for wait := time.Duration(0); rpc.Sleep(ctx, wait) == nil; {
		now, err := s.takeCensus()
		wait = time.Duration(float64(now.free-min(now.free, floor)) / fillRate * float64(time.Second))
		wait = min(max(wait, minLookEvery), maxLookEvery)
		if now.free >= floor || err != nil {
			now.free = floor
			roomy, recent = now, now
			continue
		}
		allowed := min(maxGrowth, now.free/16)
		roomy = holdGrowers(roomy, now, allowed)
		if now.free > recent.free || (lostToOverwrites(recent, now) > 4*allowed && holdWriters(recent, now)) {
			recent = now
		}
	}
}

// census is the free space and the sandboxes' disks at one time.
type census struct {
	free  uint64
	disks map[*sandbox.Sandbox]usage
}

type usage struct {
	bytes   uint64
	written time.Time
}

// takeCensus counts as written what the host still holds back, which can be as much
// as a sandbox has memory, and lands even once that is paused.
func (s *Server) takeCensus() (census, error) {
	space, err := s.host.Volume.Space()
	now := census{free: space.Free, disks: map[*sandbox.Sandbox]usage{}}
	for _, one := range s.roster.all() {
		bytes, written := one.DiskUsage()
		unwritten := one.UnwrittenBytes()
		now.disks[one], now.free = usage{bytes + unwritten, written}, now.free-min(now.free, unwritten)
	}
	return now, err
}

// holdGrowers pauses those whose disks have grown too much, and returns what to
// measure against next.
func holdGrowers(then, now census, allowed uint64) census {
	next := census{disks: maps.Clone(now.disks)}
	for one, is := range now.disks {
		was, known := then.disks[one]
		running := one.Status().GetState() == nodev1.SandboxState_SANDBOX_STATE_RUNNING
		if known && running && is.bytes > was.bytes && (is.bytes <= was.bytes+allowed || !one.Hold(pausedForSpace)) {
			next.disks[one] = was
		}
	}
	return next
}

// lostToOverwrites is the loss of space that no disk's growth explains. A disk does
// not grow by overwriting what a snapshot holds, though that takes space.
func lostToOverwrites(then, now census) uint64 {
	lost := then.free - now.free
	for one, is := range now.disks {
		if was, known := then.disks[one]; known && is.bytes > was.bytes {
			lost -= min(lost, is.bytes-was.bytes)
		}
	}
	return lost
}

// holdWriters pauses all that have written, and reports whether none of them runs on.
func holdWriters(then, now census) bool {
	all := true
	for one, is := range now.disks {
		if !is.written.Equal(then.disks[one].written) && !one.Hold(pausedForSpace) {
			all = all && one.Status().GetState() != nodev1.SandboxState_SANDBOX_STATE_RUNNING
		}
	}
	return all
}
