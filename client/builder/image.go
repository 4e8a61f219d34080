package builder

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"sync"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"github.com/coppice/coppice/client"
)

// maxIndexDepth is deeper than any tool nests an image's indexes.
const maxIndexDepth = 4

// FromRegistry begins a stage with an image that is pulled.
func (b *Builder) FromRegistry(ctx context.Context, reference string) (*Stage, error) {
	parsed, err := name.ParseReference(reference)
	if err != nil {
		return nil, fmt.Errorf("%q does not name an image: %w", reference, err)
	}
	if err := b.chooseArchitecture(ctx); err != nil {
		return nil, err
	}
	image, err := remote.Image(parsed, append([]remote.Option{remote.WithContext(ctx), remote.WithPlatform(b.platform())}, b.Registry...)...)
	if err != nil {
		return nil, fmt.Errorf("pull %s: %w", reference, err)
	}
	// A pull checks the layers against the manifest, and not against the configuration, which
	// another image could copy in order to take this one's place in the cache.
	return b.fromImage(image, image.Digest, openBlob)
}

// FromFile begins a stage with a directory in OCI's layout, what `docker save` wrote, or an archive
// of a root filesystem.
func (b *Builder) FromFile(ctx context.Context, path string) (*Stage, error) {
	if err := b.chooseArchitecture(ctx); err != nil {
		return nil, err
	}
	notImage := func(err error) error {
		return fmt.Errorf("%s is not one image, from `docker save` or as a directory in OCI's layout, nor a tar archive of a root filesystem: %w", path, err)
	}
	if info, err := os.Stat(path); err != nil {
		return nil, err
	} else if info.IsDir() {
		index, err := layout.ImageIndexFromPath(path)
		if err != nil {
			return nil, notImage(err)
		}
		image, err := selectImage(index, b.platform(), maxIndexDepth)
		if err != nil {
			return nil, notImage(err)
		}
		return b.fromImage(image, image.ConfigName, openBlob)
	} else if !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s must be a regular file, because it is read more than once", path)
	}
	open := b.savedImage(path)
	if plain, err := isRootFilesystem(open); err != nil {
		return nil, notImage(err)
	} else if plain {
		return b.fromRootFilesystem(open)
	}
	image, err := tarball.Image(open, nil)
	if err != nil {
		return nil, notImage(err)
	}
	return b.fromImage(image, image.ConfigName, v1.Layer.Uncompressed)
}

// selectImage finds the one image of an index that a sandbox can run.
func selectImage(index v1.ImageIndex, platform v1.Platform, depth int) (v1.Image, error) {
	manifest, err := index.IndexManifest()
	if err != nil {
		return nil, err
	}
	fitting := map[v1.Hash]v1.Descriptor{}
	for _, entry := range manifest.Manifests {
		if entry.Platform == nil || entry.Platform.Satisfies(platform) {
			fitting[entry.Digest] = entry
		}
	}
	for _, entry := range fitting {
		if len(fitting) == 1 && entry.MediaType.IsImage() {
			return index.Image(entry.Digest)
		}
		if inner, err := index.ImageIndex(entry.Digest); len(fitting) == 1 && depth > 0 && err == nil {
			return selectImage(inner, platform, depth-1)
		}
	}
	return nil, fmt.Errorf("it has %d entries for %s", len(fitting), platform)
}

func (b *Builder) fromImage(image v1.Image, identify func() (v1.Hash, error), open func(v1.Layer) (io.ReadCloser, error)) (*Stage, error) {
	file, configErr := image.ConfigFile()
	id, idErr := identify()
	if err := errors.Join(configErr, idErr); err != nil {
		return nil, fmt.Errorf("read the image: %w", err)
	}
	if built := file.Platform(); built != nil {
		if err := b.usePlatform("the image", built.String()); err != nil {
			return nil, err
		}
	}
	s := b.FromLayers(id.String())
	s.User, s.Workdir, s.Entrypoint, s.Cmd = file.Config.User, file.Config.WorkingDir, file.Config.Entrypoint, file.Config.Cmd
	s.shell, s.onBuild = file.Config.Shell, file.Config.OnBuild
	for _, pair := range file.Config.Env {
		name, value, _ := strings.Cut(pair, "=")
		s.Env[name] = value
	}
	s.image.workdir = s.Workdir
	// Listing the layers of a file can read them all.
	count, list := len(file.RootFS.DiffIDs), sync.OnceValues(image.Layers)
	for i := range count {
		s.image.layers = append(s.image.layers, func(_ context.Context, w io.Writer) error {
			b.logf("Reading layer %d of %d", i+1, count)
			layers, err := list()
			if err != nil {
				return fmt.Errorf("read the image: %w", err)
			} else if len(layers) != count {
				return fmt.Errorf("the image has %d layers, and its configuration lists %d", len(layers), count)
			}
			plain, err := open(layers[i])
			if err == nil {
				defer plain.Close()
				_, err = io.Copy(w, plain)
			}
			if err != nil {
				return fmt.Errorf("read layer %d of the image: %w", i+1, err)
			}
			return nil
		})
	}
	return s, nil
}

// FromLayers begins a stage with layers, or an empty one without any. id identifies them in
// the cache.
func (b *Builder) FromLayers(id string, layers ...client.Layer) *Stage {
	return &Stage{b: b, key: cacheKey(id, b.Spec.GetSize(), b.Spec.GetArchitecture()), Env: map[string]string{}, BuildEnv: map[string]string{}, image: &image{id: id, layers: layers}}
}
