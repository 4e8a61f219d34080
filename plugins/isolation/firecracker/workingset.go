package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// A new checkpoint's memory is not in the page cache. A restored guest would wait for the disk again
// and again, and Linux reads megabytes around each page that it misses. So a checkpoint lists the
// blocks that its sandbox has touched since its own restore, and the next restore reads those at once.
// The list is only a hint, which may be missing or wrong.

const (
	// blockSize is how much Linux maps around a page that is touched, and so the most that it can tell.
	blockSize = 64 << 10
	// maxWorkingSet is the most that is listed. A sandbox that has touched more passes on the list that it got.
	maxWorkingSet = 128 << 20
	// workingSetLimit bounds the file, which has each block's number in four bytes, little-endian.
	workingSetLimit = maxWorkingSet / blockSize * 4
)

// recordWorkingSet lists the blocks of the restored memory that a Firecracker has mapped.
func (s sandbox) recordWorkingSet(pid int) error {
	process, err := procfs.NewProc(pid)
	if err != nil {
		return err
	}
	if stat, err := process.Stat(); err != nil || stat.ResidentMemory() > maxWorkingSet {
		return err
	}
	mappings, mapsErr := process.ProcMaps()
	base, baseErr := os.Stat(s.path(baseFile))
	pagemap, err := os.Open(fmt.Sprintf("/proc/%d/pagemap", pid))
	if err = errors.Join(err, mapsErr, baseErr); err != nil {
		return err
	}
	defer pagemap.Close()
	var list []byte
	// A compromised Firecracker could have mapped any amount.
	unread := base.Size()
	for _, m := range mappings {
		if filepath.Base(m.Pathname) != filepath.Base(jailRestoredMemory) {
			continue
		}
		if unread -= int64(m.EndAddr - m.StartAddr); unread < 0 {
			return nil
		}
		if list, err = appendMapped(list, pagemap, m); err != nil {
			return err
		}
	}
	if len(list) == 0 || len(list) > workingSetLimit {
		return nil
	}
	return os.WriteFile(s.path(workingSetFile), list, 0o600)
}

func appendMapped(list []byte, pagemap io.ReaderAt, m *procfs.ProcMap) ([]byte, error) {
	// Documentation/admin-guide/mm/pagemap.rst in Linux describes the entries.
	const entrySize, present = 8, 1 << 63
	page := int64(os.Getpagesize())
	entries := make([]byte, int64(m.EndAddr-m.StartAddr)/page*entrySize)
	if _, err := pagemap.ReadAt(entries, int64(m.StartAddr)/page*entrySize); err != nil {
		return nil, err
	}
	last := int64(-1)
	for i := int64(0); i < int64(len(entries)); i += entrySize {
		if block := (m.Offset + i/entrySize*page) / blockSize; block != last && binary.NativeEndian.Uint64(entries[i:])&present != 0 {
			list, last = binary.LittleEndian.AppendUint32(list, uint32(block)), block
		}
	}
	return list, nil
}

// prefetch starts to read the working set of the checkpoint in dir, and keeps its list for the sandbox's own checkpoints.
func (s sandbox) prefetch(dir string) error {
	var list []byte
	if file, err := os.Open(filepath.Join(dir, workingSetFile)); err == nil {
		list, _ = io.ReadAll(io.LimitReader(file, workingSetLimit))
		_ = file.Close()
	}
	memory, err := os.Open(filepath.Join(dir, memoryFile))
	if err != nil {
		return err
	}
	go func() {
		defer memory.Close()
		for rest := list; len(rest) >= 4; rest = rest[4:] {
			_ = unix.Fadvise(int(memory.Fd()), int64(binary.LittleEndian.Uint32(rest))*blockSize, blockSize, unix.FADV_WILLNEED)
		}
	}()
	return os.WriteFile(s.path(workingSetFile), list, 0o600)
}
