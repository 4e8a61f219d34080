package files

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"syscall"

	"golang.org/x/sys/unix"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	// maxLinks is the longest chain of symbolic links that Linux follows.
	maxLinks = 40
	// newFileMode passes the daemon's umask unchanged.
	newFileMode = 0o644
)

// WriteAll writes files in order as p's user, and returns how many came before the first failure.
func (p Path) WriteAll(files []*coppicev1.FileContent, attributes map[string]string) (written int) {
	_ = p.user.Do(func() error {
		temps := newTempFiles()
		defer temps.close()
		for _, file := range files {
			target, err := p.withPath(file.GetPath())
			if err == nil {
				err = temps.replace(target.path, nil, attributes, func(w io.Writer) error {
					_, err := w.Write(file.GetData())
					return err
				})
			}
			if err != nil {
				return err
			}
			written++
		}
		return nil
	})
	return written
}

// Resolve returns the absolute path that p's user means by a name, for display.
func (p Path) Resolve(name string) string { return validUTF8(p.user.Path(p.user.Home, name)) }

// replace has write fill a temporary file, and renames that to name.
func (t *tempFiles) replace(name string, mode *uint32, attributes map[string]string, write func(io.Writer) error) error {
	name, old, err := finalTarget(name)
	if err != nil {
		return err
	}
	if old != nil {
		if err := requireRegular(name, old); err != nil {
			return err
		}
		// Renaming needs only write access to the directory, but must not replace a read-only file.
		if err := unix.Faccessat2(unix.AT_FDCWD, name, unix.W_OK, unix.AT_EACCESS); err != nil {
			return err
		}
	}
	// A file that may be meant to be private is so until it is complete.
	private, first := old != nil || mode != nil, uint32(newFileMode)
	if private {
		first = 0o600
	}
	temp, err := t.createBeside(name, first)
	if err != nil {
		return err
	}
	if err = setAttributes(temp, attributes); err == nil {
		err = write(temp)
	}
	if err == nil && private {
		err = setPermissions(temp, old, mode)
	}
	if closeErr := temp.Close(); err == nil {
		err = closeErr
	}
	if err == nil {
		err = syscall.Rename(temp.Name(), name)
	}
	if err != nil {
		_ = os.Remove(temp.Name())
	}
	return withoutPath(err)
}

// setPermissions gives a file the owner and mode of the one that it replaces, if any. A mode
// that is given takes precedence.
func setPermissions(file *os.File, old fs.FileInfo, mode *uint32) error {
	var bits uint32
	if old != nil {
		stat := old.Sys().(*syscall.Stat_t)
		bits = stat.Mode & 0o7777
		if file.Chown(int(stat.Uid), int(stat.Gid)) != nil {
			bits &^= unix.S_ISUID | unix.S_ISGID // They would now grant the uploading user's permissions.
		}
	}
	if mode != nil {
		bits = *mode
	}
	return unix.Fchmod(int(file.Fd()), bits)
}

// finalTarget follows symbolic links to the path that a write would reach. It also returns the
// file's information, or nil if there is no file.
func finalTarget(name string) (string, fs.FileInfo, error) {
	for range maxLinks {
		info, err := os.Lstat(name)
		if errors.Is(err, fs.ErrNotExist) {
			return name, nil, nil
		}
		if err != nil || info.Mode().Type() != fs.ModeSymlink {
			return name, info, err
		}
		target, err := os.Readlink(name)
		if err != nil {
			return "", nil, err
		}
		if !path.IsAbs(target) {
			dir, _ := path.Split(name)
			target = dir + target // Not cleaned, since only the kernel can resolve ".." after a link.
		}
		name = target
	}
	return "", nil, syscall.ELOOP
}

// withoutPath keeps the temporary file's name out of an error.
func withoutPath(err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return pathErr.Err
	}
	return err
}
