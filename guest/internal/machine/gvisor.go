package machine

import "golang.org/x/sys/unix"

// IsGVisor reports whether the kernel is gVisor's, which presents the host's files as a 9P filesystem.
func IsGVisor() bool {
	var filesystem unix.Statfs_t
	return unix.Statfs("/", &filesystem) == nil && filesystem.Type == unix.V9FS_MAGIC
}
