package main

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/isolation/outlive"
)

const (
	// maxDeletedName leaves room for the suffix that a restore adds if the name is taken.
	maxDeletedName = unix.NAME_MAX - len(".tmp-gvisor-restore-0123456789abcdef")
	// saveMemoryFactor is the memory needed to save a deleted file, as a multiple of its size. It
	// includes a margin for the rest of the checkpoint.
	saveMemoryFactor = 7
)

// deletedFiles summarises the files that are deleted but still open. The sentry saves each by
// reading it into memory, and restores it by writing it to the disk again.
type deletedFiles struct {
	bytes int64
	// growth is how much more disk space they need after a restore, which fills their holes.
	growth, diskFree int64
	// longName is the path of a file whose name is longer than maxDeletedName.
	longName string
}

// checkDeletedFiles refuses a checkpoint that would kill the sandbox, or could not be restored.
func (d *driver) checkDeletedFiles(ctx context.Context, s sandbox, table descriptorTable) error {
	if s.checkDeletedFilesFit(table) == nil {
		return nil
	}
	// A file that was linked and then unlinked, as git's are, shows as deleted for as
	// long as the sentry caches its new name.
	_ = d.controls.use(ctx, s, func(conn *control) error { return conn.dropCachedFiles(s.id) })
	// The memory that the last checkpoint used may be about to be freed.
	var released time.Time
	if _, err := outlive.Load(s.path(releaseFile), &released); err != nil {
		return err
	}
	return outlive.Until(ctx, func() (bool, error) {
		err := s.checkDeletedFilesFit(table)
		if status.Code(err) == codes.ResourceExhausted && time.Now().Before(released) {
			return false, nil
		}
		return true, err
	})
}

func (s sandbox) checkDeletedFilesFit(table descriptorTable) error {
	files, err := s.findDeletedFiles(table)
	if err != nil {
		return err
	}
	if files.longName != "" {
		return status.Errorf(codes.FailedPrecondition,
			"gVisor cannot save the deleted file %.400q, whose name is over %d bytes: end the process that has it open", files.longName, maxDeletedName)
	}
	if files.bytes == 0 {
		return nil
	}
	var cgroups []string
	if _, err := outlive.Load(s.path(cgroupsFile), &cgroups); err != nil {
		return err
	}
	for _, dir := range cgroups {
		if room, limited := freeMemory(dir); limited && files.bytes > room/saveMemoryFactor {
			return status.Errorf(codes.ResourceExhausted,
				"processes hold %d MiB of deleted files open, and there is memory to save only %d MiB: end those processes, or free some memory",
				files.bytes>>20, max(room, 0)/saveMemoryFactor>>20)
		}
	}
	if files.growth > files.diskFree {
		return status.Errorf(codes.ResourceExhausted,
			"processes hold deleted files open that need %d KiB more of the session's disk to be restored, and %d KiB is free: end those processes, or remove some files",
			files.growth>>10, files.diskFree>>10)
	}
	return nil
}

func (s sandbox) findDeletedFiles(table descriptorTable) (files deletedFiles, _ error) {
	loop, err := s.openLoop()
	if err != nil {
		return files, err
	}
	defer loop.Close()
	var disk unix.Stat_t
	if err := unix.Fstat(int(loop.Fd()), &disk); err != nil {
		return files, os.NewSyscallError("fstat", err)
	}
	descriptors, err := os.ReadDir(table.dir())
	if errors.Is(err, fs.ErrNotExist) {
		return files, outlive.ErrEnded
	}
	counted := map[uint64]bool{}
	for _, descriptor := range descriptors {
		link := filepath.Join(table.dir(), descriptor.Name())
		target, _ := os.Readlink(link)
		path, deleted := strings.CutSuffix(target, " (deleted)")
		var file unix.Stat_t
		if !deleted || unix.Stat(link, &file) != nil || file.Dev != disk.Rdev || counted[file.Ino] {
			continue
		}
		counted[file.Ino] = true
		files.bytes += file.Size
		if len(filepath.Base(path)) > maxDeletedName {
			files.longName = path
		}
		// A file without other links frees its blocks before it is rewritten.
		if file.Nlink == 0 {
			files.growth += max(0, file.Size-file.Blocks*512)
		} else {
			files.growth += file.Size
		}
		var filesystem unix.Statfs_t
		if err := unix.Statfs(link, &filesystem); err != nil {
			return files, os.NewSyscallError("statfs", err)
		}
		files.diskFree = int64(filesystem.Bavail) * filesystem.Bsize
	}
	return files, err
}

// freeMemory returns a control group's limit minus its unreclaimable memory, for version 1 or 2.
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
