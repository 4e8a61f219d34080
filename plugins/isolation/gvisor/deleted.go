package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/isolation/outlive"
)

// checkRoomForDeletedFiles refuses a checkpoint that would kill the sandbox. The
// sentry saves a file that is deleted but still open by reading it into memory.
func (s sandbox) checkRoomForDeletedFiles() error {
	size, err := s.deletedBytes()
	if err != nil || size == 0 {
		return err
	}
	var cgroups []string
	if _, err := outlive.Load(s.path(cgroupsFile), &cgroups); err != nil {
		return err
	}
	for _, dir := range cgroups {
		// Half of the room is left for the rest of the checkpoint.
		if room, limited := freeMemory(dir); limited && size > room/2 {
			return status.Errorf(codes.ResourceExhausted,
				"processes hold %d MiB of deleted files open, and there is memory to save only %d MiB: end those processes, or free some memory",
				size>>20, max(room, 0)/2>>20)
		}
	}
	return nil
}

func (s sandbox) deletedBytes() (int64, error) {
	loop, err := s.openLoop()
	if err != nil {
		return 0, err
	}
	defer loop.Close()
	var disk unix.Stat_t
	var pid int
	_, err = outlive.Load(s.path(pidFile), &pid)
	if err := errors.Join(err, unix.Fstat(int(loop.Fd()), &disk)); err != nil {
		return 0, err
	}
	dir := fmt.Sprintf("/proc/%d/fd", pid)
	descriptors, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return 0, outlive.ErrEnded
	}
	var total int64
	counted := map[uint64]bool{}
	for _, descriptor := range descriptors {
		path := filepath.Join(dir, descriptor.Name())
		var file unix.Stat_t
		if target, _ := os.Readlink(path); strings.HasSuffix(target, " (deleted)") &&
			unix.Stat(path, &file) == nil && file.Dev == disk.Rdev && !counted[file.Ino] {
			counted[file.Ino] = true
			total += file.Size
		}
	}
	return total, err
}

// freeMemory is a control group's limit less what cannot be reclaimed. It knows
// the names of both versions.
func freeMemory(dir string) (room int64, limited bool) {
	for _, name := range []string{"memory.max", "memory.limit_in_bytes"} {
		text, _ := os.ReadFile(filepath.Join(dir, name))
		if limit, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64); err == nil {
			room, limited = limit, true
		}
	}
	counters, _ := os.ReadFile(filepath.Join(dir, "memory.stat"))
	for line := range strings.Lines(string(counters)) {
		switch name, value, _ := strings.Cut(strings.TrimSpace(line), " "); name {
		case "anon", "rss", "shmem":
			used, _ := strconv.ParseInt(value, 10, 64)
			room -= used
		}
	}
	return room, limited
}
