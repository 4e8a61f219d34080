package files

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/internal/filewrite"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	// maxLinks is the longest chain of symbolic links that Linux follows.
	maxLinks = 40
	// newFileMode passes the daemon's umask unchanged.
	newFileMode = 0o644
	privateMode = 0o600
	// smallFile is the size below which an existing file is written straight from memory.
	smallFile = 256 << 10
)

// WriteAll writes files in order as p's user, and returns how many came before the first failure.
func (p Path) WriteAll(files []*coppicev1.FileContent, attributes map[string]string) (written int) {
	_ = p.user.Do(func() error {
		temps := newTempFiles(p.user)
		defer temps.close()
		for _, file := range files {
			target, err := p.withPath(file.GetPath())
			if err == nil {
				err = temps.write(target.path, bytes.NewReader(file.GetData()), metadata{attributes: attributes})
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

// write gives a path new content, as a shell's `>` would, but only once all of it has arrived.
func (t *tempFiles) write(name string, content io.Reader, meta metadata) error {
	name, old, err := writableTarget(name)
	if err != nil {
		return err
	}
	if old == nil {
		return withoutPath(t.create(name, content, meta))
	}
	return withoutPath(t.overwrite(name, old, content, meta))
}

// writableTarget is finalTarget for a file that may be written.
func writableTarget(name string) (string, fs.FileInfo, error) {
	name, old, err := finalTarget(name)
	if err != nil || old == nil {
		return name, nil, err
	}
	return name, old, cmp.Or(requireRegular(name, old), unix.Faccessat2(unix.AT_FDCWD, name, unix.W_OK, unix.AT_EACCESS))
}

func (t *tempFiles) create(name string, content io.Reader, meta metadata) error {
	// A file that may be meant to be private is so until it is complete.
	first := uint32(newFileMode)
	if meta.mode != nil {
		first = privateMode
	}
	staged, err := t.createBeside(name, first, "")
	if err != nil {
		return err
	}
	return rename(staged, name, cmp.Or(filewrite.Copy(staged, content, t.bufferFor(content)), meta.apply(staged)))
}

// rename closes a temporary file and gives it its name, or removes it after an error.
func rename(staged *os.File, name string, err error) error {
	if err = cmp.Or(err, staged.Close()); err == nil {
		err = syscall.Rename(staged.Name(), name)
	}
	if err != nil {
		_ = os.Remove(staged.Name())
	}
	return err
}

// overwrite keeps a small upload in memory, and a larger one in a temporary file.
func (t *tempFiles) overwrite(name string, old fs.FileInfo, content io.Reader, meta metadata) error {
	head, err := io.ReadAll(io.LimitReader(content, smallFile))
	if err != nil {
		return err
	}
	if len(head) < smallFile {
		if target, err := openTarget(name); target != nil {
			defer target.Close()
			defer lock(old)()
			if err := overwriteSmall(target, head); err != nil {
				return err
			}
			return meta.replace(target)
		} else if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	staged, err := t.createBeside(name, privateMode, overwriteSuffix)
	if errors.Is(err, fs.ErrPermission) || errors.Is(err, syscall.EROFS) {
		staged, err = t.createBeside(linkDir, privateMode, overwriteSuffix)
	}
	if err != nil {
		return err
	}
	err = filewrite.Fill(staged, func(w io.Writer) error {
		if _, err := w.Write(head); err != nil {
			return err
		}
		_, err := io.CopyBuffer(w, content, t.bufferFor(content))
		return err
	})
	if err != nil {
		return rename(staged, name, err)
	}
	return t.install(staged, name, meta)
}

// install puts a complete upload in the place of a file, which may have changed or gone meanwhile.
func (t *tempFiles) install(staged *os.File, name string, meta metadata) error {
	name, old, err := writableTarget(name)
	if err != nil || old == nil {
		meta.mode = cmp.Or(meta.mode, new(uint32(newFileMode)))
		return rename(staged, name, cmp.Or(err, meta.apply(staged)))
	}
	defer lock(old)()
	if !canSwap(staged, name, old) {
		if target, err := openTarget(name); err != nil {
			return rename(staged, name, err)
		} else if target != nil {
			if err = t.overwriteLarge(target, staged); err == nil {
				err = meta.replace(target)
			}
			return cmp.Or(err, target.Close(), staged.Close(), os.Remove(staged.Name()))
		}
	}
	stat := old.Sys().(*syscall.Stat_t)
	bits := stat.Mode & 0o7777
	if staged.Chown(int(stat.Uid), int(stat.Gid)) != nil {
		bits &^= unix.S_ISUID | unix.S_ISGID // They would now grant the uploading user's permissions.
	}
	meta.mode = cmp.Or(meta.mode, &bits)
	return rename(staged, name, meta.apply(staged))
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
