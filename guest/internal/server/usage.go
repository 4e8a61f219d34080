package server

import (
	"context"

	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/guest/internal/fault"
	"github.com/coppice/coppice/guest/internal/machine"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
)

// GetUsage says how much memory and disk are in use.
func (*Server) GetUsage(context.Context, *guestv1.GetUsageRequest) (*guestv1.GetUsageResponse, error) {
	var disk unix.Statfs_t
	if err := unix.Statfs("/", &disk); err != nil {
		return nil, fault.Wrap(err, "measure the disk")
	}
	memory, err := machine.ReadMemory()
	total, cached := memory.Bytes("MemTotal"), memory.Bytes("Cached")
	return &guestv1.GetUsageResponse{
		MemoryBytes: total - min(total, memory.Bytes("MemFree")+cached), CacheBytes: cached, DiskBytes: (disk.Blocks - disk.Bfree) * uint64(disk.Bsize),
	}, fault.Wrap(err, "measure the memory")
}
