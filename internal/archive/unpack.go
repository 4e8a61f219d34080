package archive

import (
	"archive/tar"
	"bufio"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/coppice/coppice/internal/filewrite"
)

const (
	// maxName is Linux's PATH_MAX.
	maxName = 4096
	// maxDirectoryBytes limits the memory for the directories whose modes are set at the end.
	// It is enough for about half a million.
	maxDirectoryBytes = 64 << 20
	directoryOverhead = 64
)

// ErrInvalid marks an archive that is damaged, too large or reaches outside its
// directory.
var ErrInvalid = errors.New("not an acceptable tar archive")

// Unpack extracts an archive into dir, which it creates if necessary. The archive may be
// hostile, so Unpack touches nothing outside dir, keeps the mode of an existing dir, and drops
// set-user-id and set-group-id bits. It replaces files and links that are in the way, but
// never directories. After an error, the entries before the failed one remain.
func Unpack(r io.Reader, dir string) error { return unpack(r, dir, nil, nil) }

// OverwriteFunc gives an existing regular file new content.
type OverwriteFunc func(path string, old fs.FileInfo, content io.Reader) error

// UnpackOver is Unpack that leaves the regular files in its way to overwrite, and the modes of
// existing directories as they are.
func UnpackOver(r io.Reader, dir string, overwrite OverwriteFunc) error {
	return unpack(r, dir, nil, overwrite)
}

// ownershipFunc applies what only an exact archive records of a file or a directory.
type ownershipFunc func(file *os.File, header *tar.Header) error

func unpack(r io.Reader, dir string, exact ownershipFunc, overwrite OverwriteFunc) error {
	_, err := os.Stat(dir)
	fresh := errors.Is(err, fs.ErrNotExist)
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()

	// r is often a pipe, on which each of tar's small reads would wait for another thread.
	entries := tar.NewReader(bufio.NewReaderSize(r, bufferSize))
	u := unpacker{root: root, fresh: fresh, exact: exact, overwrite: overwrite, overwritten: filewrite.Overwritten{}, tar: entries, buffer: make([]byte, bufferSize)}
	defer u.closeParent()
	for {
		header, err := u.tar.Next()
		if errors.Is(err, io.EOF) {
			return u.finishDirectories()
		}
		if err == nil {
			err = u.add(header)
		}
		if err != nil {
			return classify(err)
		}
	}
}

// classify marks the errors that are the archive's fault, and quotes its names.
func classify(err error) error {
	var (
		errno   syscall.Errno
		pathErr *fs.PathError
		linkErr *os.LinkError
	)
	switch {
	case errors.Is(err, tar.ErrHeader), errors.Is(err, tar.ErrFieldTooLong), errors.Is(err, io.ErrUnexpectedEOF):
		return fmt.Errorf("%w: %w", ErrInvalid, err)
	case errors.As(err, &linkErr):
		pathErr = &fs.PathError{Path: linkErr.New, Err: linkErr.Err}
	case !errors.As(err, &pathErr):
		return err
	}
	if errors.As(err, &errno) {
		return fmt.Errorf("%q: %w", pathErr.Path, errno)
	}
	// os.Root has no exported error for a path that escapes.
	return fmt.Errorf("%w: %q leads outside the directory", ErrInvalid, pathErr.Path)
}

type directory struct {
	name     string
	mode     fs.FileMode
	modified time.Time
}

type unpacker struct {
	root   *os.Root
	fresh  bool          // Unpack created the root
	exact  ownershipFunc // nil unless the archive is exact
	tar    *tar.Reader
	buffer []byte
	// overwrite is nil if files that are in the way are replaced.
	overwrite   OverwriteFunc
	overwritten filewrite.Overwritten

	// parent is the last entry's directory. It is kept open, since the next is likely to be in it too.
	parent     *os.File
	parentName string

	directories    []directory
	directoryBytes int
}

func (u *unpacker) add(header *tar.Header) error {
	if !slices.Contains([]byte{tar.TypeDir, tar.TypeReg, tar.TypeGNUSparse, tar.TypeSymlink, tar.TypeLink}, header.Typeflag) {
		return nil
	}
	if len(header.Name) > maxName || len(header.Linkname) > maxName {
		return fmt.Errorf("%w: a name is longer than %d bytes", ErrInvalid, maxName)
	}
	if err := checkNames(header); err != nil {
		return err
	}
	if !filepath.IsLocal(header.Name) {
		return fmt.Errorf("%w: %q leads outside the directory", ErrInvalid, header.Name)
	}
	name := path.Clean(header.Name)
	if name == "." && header.Typeflag == tar.TypeDir && !u.fresh {
		return nil
	}
	return u.write(name, header)
}

func (u *unpacker) closeParent() {
	if u.parent != nil {
		_ = u.parent.Close()
		u.parent = nil
	}
}

func (u *unpacker) write(name string, header *tar.Header) error {
	mode := header.FileInfo().Mode() & (fs.ModePerm | fs.ModeSticky)
	if u.exact != nil {
		mode = header.FileInfo().Mode()
	}
	switch header.Typeflag {
	case tar.TypeDir:
		if err := u.addDirectory(directory{strings.Clone(name), mode, header.ModTime}); err != nil || u.exact == nil {
			return err
		}
		dir, err := u.root.Open(name)
		if err != nil {
			return err
		}
		return errors.Join(u.exact(dir, header), dir.Chmod(mode), dir.Close())
	case tar.TypeSymlink:
		if err := u.create(name, func() error { return u.root.Symlink(filepath.FromSlash(header.Linkname), name) }); err != nil {
			return err
		}
		if u.exact != nil {
			if err := u.root.Lchown(name, header.Uid, header.Gid); err != nil {
				return err
			}
		}
		return u.setTime(name, header.ModTime)
	case tar.TypeLink:
		target := path.Clean(header.Linkname)
		if target == name {
			return nil // tar writes this for a file that was named twice
		}
		return u.create(name, func() error { return u.root.Link(target, name) })
	default:
		return u.addFile(name, mode, header)
	}
}

// create runs attempt. If that fails, it creates name's parents or removes the file in its
// way, and tries once more. An existing link is thus replaced, and never written through.
func (u *unpacker) create(name string, attempt func() error) error {
	err := attempt()
	switch {
	case errors.Is(err, fs.ErrNotExist):
		err = u.root.MkdirAll(path.Dir(name), 0o755)
	case errors.Is(err, fs.ErrExist):
		if info, err := u.root.Lstat(name); err == nil && info.IsDir() {
			return &fs.PathError{Op: "replace", Path: name, Err: syscall.EISDIR}
		} else if err != nil || !info.Mode().IsRegular() {
			u.closeParent() // It may have been reached through this link.
		}
		err = u.root.Remove(name)
	default:
		return err
	}
	if err != nil {
		return err
	}
	return attempt()
}

func (u *unpacker) addFile(name string, mode fs.FileMode, header *tar.Header) error {
	file, err := u.createFile(name)
	if errors.Is(err, fs.ErrExist) && u.overwrite != nil {
		if info, err := u.root.Lstat(name); err == nil && info.Mode().IsRegular() && u.overwritten.Add(info) {
			if err := u.overwrite(filepath.Join(u.root.Name(), name), info, u.tar); err != nil {
				return fmt.Errorf("%q: %w", name, err)
			}
			// Another user's file can be written, but not given a time.
			if err := u.setTime(name, header.ModTime); !errors.Is(err, syscall.EPERM) {
				return err
			}
			return nil
		}
	}
	if err != nil {
		err = u.create(name, func() (err error) {
			file, err = u.createFile(name)
			return err
		})
	}
	if err != nil {
		return err
	}
	err = filewrite.Copy(file, u.tar, u.buffer)
	if err == nil && u.exact != nil {
		err = u.exact(file, header)
	}
	if err := errors.Join(err, file.Chmod(mode), file.Close()); err != nil {
		_ = u.root.Remove(name) // Leave no partial file that could be taken for a complete one.
		return err
	}
	return u.setTime(name, header.ModTime)
}

func (u *unpacker) addDirectory(dir directory) error {
	if u.directoryBytes += len(dir.name) + directoryOverhead; u.directoryBytes > maxDirectoryBytes {
		return fmt.Errorf("%w: it has too many directories, so copy it in parts", ErrInvalid)
	}
	if info, err := u.root.Stat(dir.name); err != nil || !info.IsDir() {
		if err := u.create(dir.name, func() error { return u.root.Mkdir(dir.name, 0o700) }); err != nil {
			return err
		}
	} else {
		if u.overwrite != nil {
			dir.mode = info.Mode()
		}
		if info.Mode()&0o200 == 0 {
			// A read-only directory from an earlier copy. If the chmod fails, so will the write, with a better error.
			_ = u.root.Chmod(dir.name, info.Mode()|0o700)
		}
	}
	u.directories = append(u.directories, dir)
	return nil
}

// finishDirectories sets the directories' modes and times, children first. It runs last,
// because adding to a directory changes its time and needs write permission.
func (u *unpacker) finishDirectories() error {
	for _, dir := range slices.Backward(u.directories) {
		if info, err := u.root.Lstat(dir.name); err != nil || !info.IsDir() {
			continue // An existing link to a directory was used in its place.
		}
		err := u.setTime(dir.name, dir.modified)
		if err == nil {
			err = u.root.Chmod(dir.name, dir.mode)
		}
		// Another user's directory, such as /tmp, can be filled but not changed.
		if err != nil && !errors.Is(err, syscall.EPERM) {
			return classify(err)
		}
	}
	return nil
}
