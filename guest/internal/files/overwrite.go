package files

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/guest/internal/account"
	"github.com/coppice/coppice/guest/internal/etc"
	"github.com/coppice/coppice/guest/internal/machine"
	"github.com/coppice/coppice/internal/archive"
	"github.com/coppice/coppice/internal/filewrite"
)

// writing keeps two uploads from being written into one file at once. Files share its locks.
var writing [256]sync.Mutex

func lock(file fs.FileInfo) (unlock func()) {
	mu := &writing[file.Sys().(*syscall.Stat_t).Ino%uint64(len(writing))]
	mu.Lock()
	return mu.Unlock
}

// openTarget opens an existing file for writing. It returns nil if the file is a program, which is
// replaced instead.
func openTarget(name string) (*os.File, error) {
	// The flags guard against the file having become a pipe, a device or a link since it was checked.
	const flags = unix.O_NONBLOCK | unix.O_NOCTTY | unix.O_NOFOLLOW | unix.O_CLOEXEC
	fd, err := unix.Open(name, unix.O_RDWR|flags, 0)
	if errors.Is(err, unix.EACCES) {
		fd, err = unix.Open(name, unix.O_WRONLY|flags, 0)
	}
	if errors.Is(err, unix.ETXTBSY) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(fd), name)
	if filewrite.IsProgram(file) {
		return nil, file.Close()
	}
	return file, nil
}

// overwriteSmall writes what extends the file first, so that a full disk leaves it as it was.
func overwriteSmall(target *os.File, content []byte) error {
	info, err := target.Stat()
	if err != nil {
		return err
	}
	common := min(info.Size(), int64(len(content)))
	if _, err := target.WriteAt(content[common:], common); err != nil {
		_ = target.Truncate(common)
		return err
	}
	if _, err := target.WriteAt(content[:common], 0); err != nil || len(content) > 0 && common == info.Size() {
		return err
	}
	return target.Truncate(common)
}

// canSwap reports whether staged can take the place of the old file without anything noticing, and
// if so gives it the old file's owner. Renaming is then faster than a copy, and atomic.
func canSwap(staged *os.File, name string, old fs.FileInfo) bool {
	stat := old.Sys().(*syscall.Stat_t)
	info, err := staged.Stat()
	if err != nil || info.Sys().(*syscall.Stat_t).Dev != stat.Dev || filepath.Dir(staged.Name()) != filepath.Dir(name) || filewrite.HasOtherNames(old) {
		return false
	}
	attributes, _ := archive.Attributes(name)
	for key := range attributes {
		if !strings.HasPrefix(key, userAttributes) {
			return false
		}
	}
	var open bool
	account.AsRoot(func() { open = isOpen(old) })
	return !open && staged.Chown(int(stat.Uid), int(stat.Gid)) == nil
}

// isOpen reports whether any command has a file open.
func isOpen(file fs.FileInfo) bool {
	pids, _ := machine.Processes()
	return slices.ContainsFunc(pids, func(pid int) bool {
		dir := fmt.Sprintf("/proc/%d/fd/", pid)
		descriptors, _ := os.ReadDir(dir)
		return slices.ContainsFunc(descriptors, func(entry fs.DirEntry) bool {
			// Compare names first, since a stat can hang on a filesystem that a command serves.
			if target, _ := os.Readlink(dir + entry.Name()); filepath.Base(target) != file.Name() {
				return false
			}
			info, err := os.Stat(dir + entry.Name())
			return err == nil && os.SameFile(info, file)
		})
	})
}

// commit is the record of a copy in place that is under way. If the sandbox ends during the copy, the
// next boot repeats it. The record is a stored format.
type commit struct {
	User   account.User `json:"user"`
	Staged string       `json:"staged"`
	Target string       `json:"target"`
}

const commitSuffix = ".commit"

// overwriteLarge copies a complete upload over its target.
func (t *tempFiles) overwriteLarge(target, staged *os.File) error {
	if err := cmp.Or(filewrite.CheckRoom(target, staged), staged.Sync()); err != nil {
		return err
	}
	if t.linked {
		path := linkDir + t.name + commitSuffix
		record, err := json.Marshal(commit{t.user, staged.Name(), target.Name()})
		account.AsRoot(func() { err = cmp.Or(err, writeSynced(path, record)) })
		defer account.AsRoot(func() { _ = os.Remove(path) })
		if err != nil {
			return err
		}
	}
	return filewrite.Overwrite(target, staged)
}

func writeSynced(path string, content []byte) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL|os.O_SYNC, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(content)
	return cmp.Or(err, file.Close())
}

// repeatCommit finishes the copy that a record describes. Any user can make a file in linkDir, so
// only root's count.
func repeatCommit(path string) error {
	info, err := os.Lstat(path)
	if err != nil || !info.Mode().IsRegular() || info.Sys().(*syscall.Stat_t).Uid != 0 {
		return err
	}
	var c commit
	if record, err := etc.Read(path); err != nil || len(record) == 0 {
		return err // An empty record was never complete, so the copy had not begun.
	} else if err := json.Unmarshal(record, &c); err != nil {
		return err
	}
	return c.User.Do(func() error {
		staged, err := os.OpenFile(c.Staged, os.O_RDONLY|unix.O_NONBLOCK|unix.O_NOFOLLOW, 0)
		if err != nil {
			return err
		}
		defer staged.Close()
		target, err := os.OpenFile(c.Target, os.O_WRONLY|unix.O_NONBLOCK|unix.O_NOFOLLOW, 0)
		if err != nil {
			return err
		}
		return cmp.Or(filewrite.Overwrite(target, staged), target.Close())
	})
}
