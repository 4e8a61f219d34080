package runtimes

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"syscall"

	"github.com/docker/go-units"

	"github.com/coppice/coppice/services/node/internal/volume"
)

const maxFiles, maxBytes = 64, 2 * units.GiB

var (
	validName         = regexp.MustCompile(`^(\w[\w.-]{0,63}/)?\w[\w.-]{0,63}$`)
	errDigestMismatch = errors.New("its files do not match its digest")
)

// buildFiles lists and opens the files of a build.
type buildFiles struct {
	names []string
	open  func(name string) (*os.File, error)
}

func installedFiles(paths map[string]string) buildFiles {
	return buildFiles{slices.Collect(maps.Keys(paths)), func(name string) (*os.File, error) { return os.Open(paths[name]) }}
}

// flatName is a file's name in an image, which is only one directory deep.
func flatName(name string) string { return url.PathEscape(name) }

// each visits the files in the order of their names, within the limits of a build.
func (f buildFiles) each(visit func(name string, content io.Reader) error) error {
	if len(f.names) > maxFiles {
		return fmt.Errorf("%w: there are more than %d files", errDigestMismatch, maxFiles)
	}
	left := int64(maxBytes)
	for _, name := range slices.Sorted(slices.Values(f.names)) {
		if !validName.MatchString(name) {
			return fmt.Errorf("%w: %.140q is not a valid file name", errDigestMismatch, name)
		}
		file, err := f.open(name)
		if err != nil {
			return err
		}
		defer file.Close()
		info, err := file.Stat()
		if err != nil {
			return err
		}
		if left -= info.Size(); left < 0 || !info.Mode().IsRegular() {
			return fmt.Errorf("%w: %s is not a regular file, or the files total more than %s", errDigestMismatch, name, units.BytesSize(maxBytes))
		}
		if err := visit(name, io.LimitReader(file, info.Size())); err != nil {
			return err
		}
	}
	return nil
}

// digest is the SHA-256 of what sha256sum prints for the files, so an operator can check it.
func (f buildFiles) digest() (string, error) {
	list := sha256.New()
	err := f.each(func(name string, content io.Reader) error {
		hash := sha256.New()
		_, err := io.Copy(hash, content)
		fmt.Fprintf(list, "%x  %s\n", hash.Sum(nil), name)
		return err
	})
	return fmt.Sprintf("%x", list.Sum(nil)), err
}

// addFrom adds the build that a snapshot holds. Those files are not trusted, because object
// storage and the snapshotter could have changed them.
func (s *Store) addFrom(digest string, snapshot volume.Image) error {
	root, err := os.OpenRoot(string(snapshot))
	if err != nil {
		return err
	}
	defer root.Close()
	open := func(name string) (*os.File, error) {
		return root.OpenFile(filepath.Join(volume.RuntimeDir, name), os.O_RDONLY|syscall.O_NONBLOCK, 0)
	}
	dir, err := open(".")
	if err != nil {
		return err
	}
	defer dir.Close()
	names, err := dir.Readdirnames(maxFiles + 1)
	if err != nil {
		return errors.Join(errDigestMismatch, err)
	}
	for i := range names {
		names[i], _ = url.PathUnescape(names[i]) // A malformed name becomes empty, and each refuses it.
	}
	return s.add(digest, buildFiles{names, func(name string) (*os.File, error) { return open(flatName(name)) }})
}

// add copies a build into the store, unless it is already there. It verifies the copy and not
// the source, because only root can change the copy.
func (s *Store) add(digest string, from buildFiles) error {
	if s.Image(digest).Exists() {
		return nil
	}
	staged, err := os.MkdirTemp(s.dir, "draft")
	if err != nil {
		return err
	}
	defer os.RemoveAll(staged)
	image := volume.Image(filepath.Join(staged, imageDir))
	if err := os.MkdirAll(image.Runtime(), 0o750); err != nil {
		return err
	}
	copies := map[string]string{}
	err = from.each(func(name string, content io.Reader) error {
		copies[name] = filepath.Join(staged, programsDir, name)
		if err := writeProgram(copies[name], content); err != nil {
			return err
		}
		return os.Link(copies[name], filepath.Join(image.Runtime(), flatName(name)))
	})
	if err != nil {
		return err
	}
	if found, err := installedFiles(copies).digest(); err != nil {
		return err
	} else if found != digest {
		return errDigestMismatch
	}
	if err := os.Chmod(staged, 0o750); err != nil {
		return err
	}
	return volume.Commit(staged, filepath.Join(s.dir, digest))
}

// writeProgram writes an executable file. io.Copy makes a reflink if content is on the same volume.
func writeProgram(path string, content io.Reader) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o750); err != nil {
		return err
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = io.Copy(file, content)
	return errors.Join(err, file.Chmod(0o555), file.Close())
}
