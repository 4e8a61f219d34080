package server

import (
	"context"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/guest/internal/fault"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
)

// GetUsage says how much memory and disk are in use.
func (*Server) GetUsage(context.Context, *guestv1.GetUsageRequest) (*guestv1.GetUsageResponse, error) {
	var disk unix.Statfs_t
	if err := unix.Statfs("/", &disk); err != nil {
		return nil, fault.Wrap(err, "measure the disk")
	}
	text, err := os.ReadFile("/proc/meminfo")
	bytes := map[string]uint64{}
	for line := range strings.Lines(string(text)) {
		var name string
		var kibibytes uint64
		_, _ = fmt.Sscan(line, &name, &kibibytes)
		bytes[name] = kibibytes << 10
	}
	total, cached := bytes["MemTotal:"], bytes["Cached:"]
	return &guestv1.GetUsageResponse{
		MemoryBytes: total - min(total, bytes["MemFree:"]+cached), CacheBytes: cached, DiskBytes: (disk.Blocks - disk.Bfree) * uint64(disk.Bsize),
	}, fault.Wrap(err, "measure the memory")
}
