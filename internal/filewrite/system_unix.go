//go:build unix

package filewrite

import (
	"cmp"
	"io/fs"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// HasOtherNames reports whether a file has hard links.
func HasOtherNames(info fs.FileInfo) bool { return info.Sys().(*syscall.Stat_t).Nlink > 1 }

func idOf(info fs.FileInfo) fileID {
	stat := info.Sys().(*syscall.Stat_t)
	return fileID{uint64(stat.Dev), stat.Ino} //nolint:unconvert // Dev's type differs between systems.
}

// SameOwner reports whether two files have the same user and group.
func SameOwner(a, b fs.FileInfo) bool {
	first, second := a.Sys().(*syscall.Stat_t), b.Sys().(*syscall.Stat_t)
	return first.Uid == second.Uid && first.Gid == second.Gid
}

// CheckRoom fails if Overwrite could fill the disk. It does not count on the space that the old
// content frees, since gVisor reports holes as used.
func CheckRoom(target, staged *os.File) error {
	const statBlock, margin = 512, 1 << 20
	var (
		file unix.Stat_t
		disk unix.Statfs_t
	)
	if err := cmp.Or(unix.Fstat(int(staged.Fd()), &file), unix.Fstatfs(int(target.Fd()), &disk)); err != nil {
		return err
	}
	if uint64(file.Blocks)*statBlock+margin > disk.Bavail*uint64(disk.Bsize) {
		return syscall.ENOSPC
	}
	return nil
}
