package main

import (
	"os"

	"golang.org/x/sys/unix"
)

// commonFiles are read by nearly every command: the C library and its loader, where Debian, Fedora
// and Alpine keep them, the shell, and the lists of accounts.
var commonFiles = []string{
	"/etc/passwd", "/etc/group", "/etc/ld.so.cache", "/bin/sh", "/lib64/libc.so.6",
	"/lib64/ld-linux-x86-64.so.2", "/lib/x86_64-linux-gnu/libc.so.6", "/lib/ld-musl-x86_64.so.1",
	"/lib/ld-linux-aarch64.so.1", "/lib/aarch64-linux-gnu/libc.so.6", "/lib/ld-musl-aarch64.so.1",
}

// maxPrefetch is how much of each file is read.
const maxPrefetch = 4 << 20

// prefetch reads the commonFiles of a mounted image into the page cache, while the sentry starts. A
// cloned disk shares no cache with its source, so the first command would wait for each in turn.
func prefetch(image, mount *os.File) {
	// Otherwise btrfs reads several times as much of the image.
	_ = unix.Fadvise(int(image.Fd()), 0, 0, unix.FADV_RANDOM)
	for _, path := range commonFiles {
		prefetchFile(mount, path)
	}
	_ = unix.Fadvise(int(image.Fd()), 0, 0, unix.FADV_NORMAL)
}

// prefetchFile does not trust the tree: no link leads out of it, a pipe does not block, and the
// mount allows no devices.
func prefetchFile(mount *os.File, path string) {
	fd, err := unix.Openat2(int(mount.Fd()), path, &unix.OpenHow{
		Flags:   unix.O_RDONLY | unix.O_NONBLOCK | unix.O_CLOEXEC,
		Resolve: unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_XDEV | unix.RESOLVE_NO_MAGICLINKS,
	})
	if err != nil {
		return
	}
	defer unix.Close(fd)
	var file unix.Stat_t
	if unix.Fstat(fd, &file) == nil && file.Mode&unix.S_IFMT == unix.S_IFREG && file.Size > 0 {
		size := min(file.Size, maxPrefetch)
		_ = unix.Fadvise(fd, 0, size, unix.FADV_WILLNEED)
		// That only starts the reads.
		_, _ = unix.Pread(fd, make([]byte, 1), size-1)
	}
}
