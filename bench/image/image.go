// Package image makes a container image of many real files.
package image

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"golang.org/x/sync/errgroup"
)

const (
	layers, filesPerLayer = 5, 10_000
	// One file in this many has a second name and an extended attribute. The next layer removes as many others.
	specialEvery = 100

	// Program is in the image, and exits at once.
	Program = "/bin/gofmt"
)

// Write makes an image of 50,000 files in OCI's layout, and returns the paths of its layers.
// Each layer has Go's sources under a cipher of its own, so that no two share any content.
func Write(dir, goRoot string) (blobs []string, _ error) {
	sources := os.DirFS(filepath.Join(goRoot, "src"))
	var names []string
	err := fs.WalkDir(sources, ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() && len(names) < filesPerLayer {
			names = append(names, name)
		}
		return err
	})
	program, programErr := os.ReadFile(filepath.Join(goRoot, Program))
	if err := errors.Join(err, programErr); err != nil || len(names) < filesPerLayer {
		return nil, errors.Join(err, fmt.Errorf("%s needs gofmt and %d source files", goRoot, filesPerLayer))
	}
	made := make([]v1.Layer, layers)
	var work errgroup.Group
	for i := range made {
		work.Go(func() (err error) {
			var packed bytes.Buffer
			if err := writeLayer(&packed, i, sources, names, program); err != nil {
				return err
			}
			made[i], err = tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(packed.Bytes())), nil })
			return err
		})
	}
	if err := work.Wait(); err != nil {
		return nil, err
	}
	image, err := mutate.AppendLayers(empty.Image, made...)
	if err != nil {
		return nil, err
	}
	index, err := layout.Write(dir, empty.Index)
	if err != nil {
		return nil, err
	}
	for _, layer := range made {
		digest, err := layer.Digest()
		if err != nil {
			return nil, err
		}
		blobs = append(blobs, filepath.Join(dir, "blobs", digest.Algorithm, digest.Hex))
	}
	return blobs, index.AppendImage(image)
}

func writeLayer(to io.Writer, layer int, sources fs.FS, names []string, program []byte) (err error) {
	compressed := gzip.NewWriter(to)
	w := tar.NewWriter(compressed)
	add := func(header tar.Header, content []byte) {
		if header.Mode, header.Size = 0o755, int64(len(content)); err == nil {
			if err = w.WriteHeader(&header); err == nil {
				_, err = w.Write(content)
			}
		}
	}
	if layer == 0 {
		add(tar.Header{Name: Program[1:]}, program)
	}
	for i, name := range names {
		content, readErr := fs.ReadFile(sources, name)
		if readErr != nil {
			return readErr
		}
		for at := range content {
			content[at] ^= byte(layer + 1)
		}
		header := tar.Header{Name: fmt.Sprintf("opt/%d/%s", layer, name)}
		if i%specialEvery != 0 {
			add(header, content)
			continue
		}
		header.PAXRecords = map[string]string{"SCHILY.xattr.user.origin": name}
		add(header, content)
		add(tar.Header{Typeflag: tar.TypeLink, Name: header.Name + ".link", Linkname: header.Name}, nil)
		if layer > 0 {
			below := names[i+1]
			add(tar.Header{Name: fmt.Sprintf("opt/%d/%s/.wh.%s", layer-1, path.Dir(below), path.Base(below))}, nil)
		}
	}
	return errors.Join(err, w.Close(), compressed.Close())
}
