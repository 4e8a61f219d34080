package main

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/internal/testbed"
)

// This process stands for Firecracker.
func TestARestoreReadsWhatTheLastOneTouched(t *testing.T) {
	const size = 16 << 20
	volume := testbed.Btrfs(t, "1G")
	s, path := sandbox{dir: volume}, filepath.Join(volume, jailRestoredMemory)
	require.NoError(t, errors.Join(os.WriteFile(path, make([]byte, size), 0o600), os.Link(path, s.path(baseFile)), os.Link(path, s.path(memoryFile))))
	file, err := os.Open(path)
	require.NoError(t, err)
	defer file.Close()
	memory, err := unix.Mmap(int(file.Fd()), 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE)
	require.NoError(t, err)
	defer func() { assert.NoError(t, unix.Munmap(memory)) }()

	memory[3*blockSize], memory[200*blockSize+5000], memory[201*blockSize-1] = 1, 1, 1
	require.NoError(t, s.recordWorkingSet(os.Getpid()))
	list, err := os.ReadFile(s.path(workingSetFile))
	require.NoError(t, err)
	require.Equal(t, []byte{3, 0, 0, 0, 200, 0, 0, 0}, list)

	cached := func() (blocks []int) {
		pages := make([]byte, size/os.Getpagesize())
		_, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&memory[0])), size, uintptr(unsafe.Pointer(&pages[0])))
		require.Zero(t, errno)
		for block := range size / blockSize {
			if pages[block*blockSize/os.Getpagesize()]&1 != 0 {
				blocks = append(blocks, block)
			}
		}
		return blocks
	}
	require.NoError(t, errors.Join(unix.Madvise(memory, unix.MADV_DONTNEED), file.Sync(), dropCache(path)))
	require.Empty(t, cached())
	restored := sandbox{dir: t.TempDir()}
	require.NoError(t, restored.prefetch(volume))
	assert.EventuallyWithT(t, func(c *assert.CollectT) { assert.Equal(c, []int{3, 200}, cached()) }, time.Minute, time.Millisecond)
	assert.FileExists(t, restored.path(workingSetFile))
}
