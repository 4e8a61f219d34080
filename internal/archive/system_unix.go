//go:build unix

package archive

import (
	"archive/tar"
	"io/fs"
	"os"
	"path"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// regularFileFlags guard against a file that was swapped for a pipe or a link after it was listed.
const regularFileFlags = os.O_RDONLY | syscall.O_NONBLOCK | syscall.O_NOFOLLOW

// hardLinked returns a file's inode, and whether it has more than one name.
func hardLinked(info fs.FileInfo) (inode, bool) {
	stat := info.Sys().(*syscall.Stat_t)
	return inode{uint64(stat.Dev), stat.Ino}, stat.Nlink > 1 //nolint:unconvert // Dev's type differs between systems.
}

// checkNames accepts every name, because a sandbox's names are valid here too.
func checkNames(*tar.Header) error { return nil }

// setTime does not follow a final link, which os.Root.Chtimes would.
func (u *unpacker) setTime(name string, modified time.Time) error {
	parent, err := u.root.Open(path.Dir(name))
	if err != nil {
		return err
	}
	defer parent.Close()
	at, err := unix.TimeToTimespec(modified)
	if err == nil {
		err = unix.UtimesNanoAt(int(parent.Fd()), path.Base(name), []unix.Timespec{at, at}, unix.AT_SYMLINK_NOFOLLOW)
	}
	if err != nil {
		return &fs.PathError{Op: "set time of", Path: name, Err: err}
	}
	return nil
}
