package builder

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/v1/tarball"
)

// systemDirs are at the top of root filesystems, and never at the top of a saved image.
var systemDirs = []string{"bin", "etc", "lib", "sbin", "usr"}

// isRootFilesystem tells an archive of an image's files from one of its layers and manifest.
func isRootFilesystem(open tarball.Opener) (bool, error) {
	file, err := open()
	if err != nil {
		return false, err
	}
	defer file.Close()
	var manifest, layout, nested bool
	var top string
	oneTop := true
	for entries := tar.NewReader(file); ; {
		header, err := entries.Next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return false, err
		}
		first, rest, _ := strings.Cut(path.Join("/", header.Name)[1:], "/")
		if slices.Contains(systemDirs, first) {
			return true, nil
		} else if first == "" || header.Typeflag == tar.TypeXGlobalHeader {
			continue
		}
		manifest, layout = manifest || first == "manifest.json" || first == "repositories", layout || first == "oci-layout"
		nested = nested || strings.HasPrefix(rest+"/", "etc/") || rest == "manifest.json" || rest == "oci-layout"
		top, oneTop = first, oneTop && (top == "" || top == first)
	}
	switch {
	case manifest:
		return false, nil
	case layout:
		return false, errors.New("it is an archive of OCI's layout: unpack it, and name the directory")
	case top == "":
		return false, errors.New("it is empty")
	case oneTop && nested:
		return false, fmt.Errorf("all its files are under %q: pack that directory's contents, as `tar -C DIR -cf FILE .` does", top)
	}
	return true, nil
}

// fromRootFilesystem begins a stage with an archive as its only layer.
func (b *Builder) fromRootFilesystem(open tarball.Opener) (*Stage, error) {
	read := func(w io.Writer) ([]byte, error) {
		file, err := open()
		if err != nil {
			return nil, err
		}
		defer file.Close()
		sum := sha256.New()
		if _, err := io.Copy(io.MultiWriter(w, sum), file); err != nil {
			return nil, fmt.Errorf("read the root filesystem: %w", err)
		}
		return sum.Sum(nil), nil
	}
	id, err := read(io.Discard)
	if err != nil {
		return nil, err
	}
	return b.FromLayers(fmt.Sprintf("rootfs:%x", id), func(_ context.Context, w io.Writer) error {
		b.logf("Reading the root filesystem")
		now, err := read(w)
		if err == nil && !bytes.Equal(now, id) {
			return errors.New("the file changed while it was read: build again")
		}
		return err
	}), nil
}
