package main

import (
	"math/rand/v2"
	"os"
	"time"

	"github.com/coppice/coppice/plugins/isolation/outlive"
)

// longAgo, in nanoseconds since 1970, is in 1988.
const longAgo = 1 << 59

// disk is what the driver remembers of a sandbox's disk image.
type disk struct {
	Path string `json:"path"`
	// FirstMark is from before the guest ran.
	FirstMark uint64 `json:"first_mark"`
}

func (s sandbox) disk() (saved disk) {
	_, _ = outlive.Load(s.path(diskFile), &saved)
	return saved
}

// mark returns a number that changes when the file is written, or zero. It is the
// file's time, set back to a random instant long ago: two writes can get the same
// time from the clock, but no write gets that one.
func mark(path string) uint64 {
	info, err := os.Stat(path)
	if err != nil {
		return 0
	}
	written := info.ModTime().UnixNano()
	if written >= longAgo {
		written = rand.Int64N(longAgo)
		if os.Chtimes(path, time.Time{}, time.Unix(0, written)) != nil {
			return 0
		}
	}
	return uint64(written)
}
