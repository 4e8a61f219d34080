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
	validName      = regexp.MustCompile(`^(\w[\w.-]{0,63}/)?\w[\w.-]{0,63}$`)
	errNotTheBuild = errors.New("its files are not the ones that its digest names")
)

// files is where a build can be read.
type files struct {
	names []string
	open  func(name string) (*os.File, error)
}

func installedFiles(paths map[string]string) files {
	return files{slices.Collect(maps.Keys(paths)), func(name string) (*os.File, error) { return os.Open(paths[name]) }}
}

// flat is a file's name in an image, which is only one directory deep.
func flat(name string) string { return url.PathEscape(name) }

// each visits the files in the order of their names, within the limits of a build.
func (f files) each(visit func(name string, content io.Reader) error) error {
	if len(f.names) > maxFiles {
		return fmt.Errorf("%w: there are more than %d", errNotTheBuild, maxFiles)
	}
	left := int64(maxBytes)
	for _, name := range slices.Sorted(slices.Values(f.names)) {
		if !validName.MatchString(name) {
			return fmt.Errorf("%w: %.140q is no name for one", errNotTheBuild, name)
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
			return fmt.Errorf("%w: %s is not a regular file, or they have more than %s", errNotTheBuild, name, units.BytesSize(maxBytes))
		}
		if err := visit(name, io.LimitReader(file, info.Size())); err != nil {
			return err
		}
	}
	return nil
}

// digest is the SHA-256 of what sha256sum prints for the files, so an operator can check it.
func (f files) digest() (string, error) {
	list := sha256.New()
	err := f.each(func(name string, content io.Reader) error {
		hash := sha256.New()
		_, err := io.Copy(hash, content)
		fmt.Fprintf(list, "%x  %s\n", hash.Sum(nil), name)
		return err
	})
	return fmt.Sprintf("%x", list.Sum(nil)), err
}

// addFrom adds the build that a snapshot holds. Storage and the snapshotter have had
// their hands on those files.
func (s *Shelf) addFrom(digest string, snapshot volume.Image) error {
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
		return errors.Join(errNotTheBuild, err)
	}
	for i := range names {
		names[i], _ = url.PathUnescape(names[i]) // A bad one is left empty, which is no name.
	}
	return s.add(digest, files{names, func(name string) (*os.File, error) { return open(flat(name)) }})
}

// add copies a build in, unless it is there. What is verified is the copy, which nobody
// else can change.
func (s *Shelf) add(digest string, from files) error {
	if s.Image(digest).Exists() {
		return nil
	}
	draft, err := os.MkdirTemp(s.dir, "draft")
	if err != nil {
		return err
	}
	defer os.RemoveAll(draft)
	image := volume.Image(filepath.Join(draft, imageDir))
	if err := os.MkdirAll(image.Runtime(), 0o750); err != nil {
		return err
	}
	copies := map[string]string{}
	err = from.each(func(name string, content io.Reader) error {
		copies[name] = filepath.Join(draft, programsDir, name)
		if err := writeProgram(copies[name], content); err != nil {
			return err
		}
		return os.Link(copies[name], filepath.Join(image.Runtime(), flat(name)))
	})
	if err != nil {
		return err
	}
	if found, err := installedFiles(copies).digest(); err != nil {
		return err
	} else if found != digest {
		return errNotTheBuild
	}
	if err := os.Chmod(draft, 0o750); err != nil {
		return err
	}
	return volume.Commit(draft, filepath.Join(s.dir, digest))
}

// writeProgram shares the blocks of content that is on the same volume.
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
