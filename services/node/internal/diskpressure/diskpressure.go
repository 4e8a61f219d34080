// Package diskpressure responds to a volume that is filling up. As free space falls:
//
//  1. Level tells the scheduler to prune snapshots, and then to prune them harder.
//  2. At the reserve, Volume.CheckFreeSpace refuses new work.
//  3. At the floor, which is part of the reserve, PauseWriters pauses sandboxes that write.
package diskpressure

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

const (
	// Each level begins when less than this share of the volume is free above the reserve.
	highPressure, criticalPressure = 0.1, 0.025
	// floorShare is the floor as a share of the reserve.
	floorShare = 0.75

	// maxFillRate is about the fastest that guests can fill a volume, in bytes a second.
	maxFillRate = 2 * units.GiB
	// The less space is free, the more often the volume is sampled.
	minSampleInterval, maxSampleInterval = 50 * time.Millisecond, 10 * time.Second
	reclaimInterval                      = 2 * time.Second
	// maxGrowth is how much a disk may grow below the floor before its sandbox is paused.
	// It leaves the owner room to run commands that clean up.
	maxGrowth = 32 * units.MiB

	pauseReason = "the node's data disk is full, and the session was writing to it: kill the writer and delete files, sessions or snapshots"
)

// Level is the pressure that the node reports to the scheduler.
func Level(space volume.Space) nodev1.Pressure {
	switch {
	case space.Below(criticalPressure):
		return nodev1.Pressure_PRESSURE_CRITICAL
	case space.Below(highPressure):
		return nodev1.Pressure_PRESSURE_HIGH
	default:
		return nodev1.Pressure_PRESSURE_UNSPECIFIED
	}
}

// Reclaim speeds up the freeing of deleted snapshots while there is pressure, until ctx ends.
func Reclaim(ctx context.Context, vol *volume.Volume) {
	for rpc.Sleep(ctx, reclaimInterval) == nil {
		if space, err := vol.Space(); err == nil && space.Below(highPressure) {
			if err := vol.Reclaim(); err != nil {
				slog.Warn("could not reclaim space", "error", err)
			}
		}
	}
}

// PauseWriters pauses the sandboxes that write while free space is below the floor, until ctx
// ends. Disks are sparse, so together they can outgrow the volume, and a refused write would
// break the filesystem of whichever guest made it.
func PauseWriters(ctx context.Context, vol *volume.Volume, sandboxes func() []*sandbox.Sandbox) {
	// A disk's growth is measured from growthBase, and other loss of space from overwriteBase.
	var growthBase, overwriteBase sample
	for wait := time.Duration(0); rpc.Sleep(ctx, wait) == nil; {
		space, err := vol.Space()
		now, floor := takeSample(space.Free, sandboxes()), uint64(floorShare*float64(space.Reserve))
		wait = time.Duration(float64(now.free-min(now.free, floor)) / maxFillRate * float64(time.Second))
		wait = min(max(wait, minSampleInterval), maxSampleInterval)
		if now.free >= floor || err != nil {
			now.free = floor
			growthBase, overwriteBase = now, now
			continue
		}
		allowed := min(maxGrowth, now.free/16)
		growthBase = pauseGrowing(growthBase, now, allowed)
		if now.free > overwriteBase.free || (lostToOverwrites(overwriteBase, now) > 4*allowed && pauseModified(overwriteBase, now)) {
			overwriteBase = now
		}
	}
}

// sample is the free space and the usage of each sandbox's disk at one time.
type sample struct {
	free  uint64
	disks map[*sandbox.Sandbox]diskUsage
}

type diskUsage struct {
	bytes    uint64
	modified time.Time
}

// takeSample counts dirty pages as already written. They can be as large as a sandbox's
// memory, and they reach the disk even after the sandbox is paused.
func takeSample(free uint64, sandboxes []*sandbox.Sandbox) sample {
	now := sample{free: free, disks: map[*sandbox.Sandbox]diskUsage{}}
	for _, sb := range sandboxes {
		bytes, modified := sb.DiskUsage()
		dirty := sb.DirtyBytes()
		now.disks[sb], now.free = diskUsage{bytes + dirty, modified}, now.free-min(now.free, dirty)
	}
	return now
}

// pauseGrowing pauses the sandboxes whose disks have grown by more than allowed, and returns
// the sample to compare with next time.
func pauseGrowing(base, now sample, allowed uint64) sample {
	next := sample{disks: maps.Clone(now.disks)}
	for sb, current := range now.disks {
		before, known := base.disks[sb]
		if known && isRunning(sb) && current.bytes > before.bytes && (current.bytes <= before.bytes+allowed || !sb.ForcePause(pauseReason)) {
			next.disks[sb] = before
		}
	}
	return next
}

// lostToOverwrites is the loss of space that no disk's growth explains. Overwriting blocks
// that a snapshot shares takes new space, but does not make the disk grow.
func lostToOverwrites(base, now sample) uint64 {
	lost := base.free - now.free
	for sb, current := range now.disks {
		if before, known := base.disks[sb]; known && current.bytes > before.bytes {
			lost -= min(lost, current.bytes-before.bytes)
		}
	}
	return lost
}

// pauseModified pauses every sandbox that has written since base, and reports whether all of
// them have stopped.
func pauseModified(base, now sample) bool {
	allStopped := true
	for sb, current := range now.disks {
		if !current.modified.Equal(base.disks[sb].modified) && !sb.ForcePause(pauseReason) {
			allStopped = allStopped && !isRunning(sb)
		}
	}
	return allStopped
}

func isRunning(sb *sandbox.Sandbox) bool {
	return sb.State() == nodev1.SandboxState_SANDBOX_STATE_RUNNING
}
