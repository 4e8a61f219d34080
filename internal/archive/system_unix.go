//go:build unix

package archive

import (
	"archive/tar"
	"errors"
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

// openParent returns a descriptor of name's directory, which the root has confined. Calls that
// take it must not follow a link.
func (u *unpacker) openParent(name string) (fd int, err error) {
	if dir := path.Dir(name); u.parent == nil || u.parentName != dir {
		u.closeParent()
		if u.parent, err = u.root.OpenFile(dir, os.O_RDONLY|syscall.O_DIRECTORY, 0); err != nil {
			return 0, err
		}
		u.parentName = dir
	}
	return int(u.parent.Fd()), nil
}

// createFile takes two system calls. os.Root.OpenFile would take two for each directory on the
// way, and six for the file.
func (u *unpacker) createFile(name string) (*os.File, error) {
	parent, err := u.openParent(name)
	if err != nil {
		return nil, err
	}
	for {
		fd, err := unix.Openat(parent, path.Base(name), unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0o600)
		if err == nil {
			return os.NewFile(uintptr(fd), name), nil
		}
		if !errors.Is(err, unix.EINTR) {
			return nil, &fs.PathError{Op: "create", Path: name, Err: err}
		}
	}
}

// setTime does not follow a final link, which os.Root.Chtimes would.
func (u *unpacker) setTime(name string, modified time.Time) error {
	parent, err := u.openParent(name)
	if err != nil {
		return err
	}
	at, err := unix.TimeToTimespec(modified)
	if err == nil {
		err = unix.UtimesNanoAt(parent, path.Base(name), []unix.Timespec{at, at}, unix.AT_SYMLINK_NOFOLLOW)
	}
	if err != nil {
		return &fs.PathError{Op: "set time of", Path: name, Err: err}
	}
	return nil
}
