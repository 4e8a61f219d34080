package main

import (
	"math/rand/v2"
	"os"
	"time"

	"github.com/coppice/coppice/plugins/isolation/outlive"
)

// maxMarkTime is a time in 1988, in nanoseconds since 1970.
const maxMarkTime = 1 << 59

// disk is the driver's record of a sandbox's disk image.
type disk struct {
	Path string `json:"path"`
	// FirstMark is the disk's mark before the guest ran.
	FirstMark uint64 `json:"first_mark"`
}

func (s sandbox) disk() (saved disk) {
	_, _ = outlive.Load(s.path(diskFile), &saved)
	return saved
}

// diskMark returns a number that changes when the file is written, or zero on failure. The number
// is the file's modification time, which diskMark resets to a random time before maxMarkTime. Two
// writes can get the same time from the clock, but no write gets that one.
func diskMark(path string) uint64 {
	info, err := os.Stat(path)
	if err != nil {
		return 0
	}
	written := info.ModTime().UnixNano()
	if written >= maxMarkTime {
		written = rand.Int64N(maxMarkTime)
		if os.Chtimes(path, time.Time{}, time.Unix(0, written)) != nil {
			return 0
		}
	}
	return uint64(written)
}
