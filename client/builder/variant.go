package builder

import (
	"context"
	"io"
	"maps"
	"os"
	"path/filepath"

	"github.com/coppice/coppice/internal/arch"
	"github.com/coppice/coppice/internal/baseimage"
)

// FromVariant begins a stage with one of Coppice's own recipes, which root builds on this host.
func (b *Builder) FromVariant(ctx context.Context, name string) (*Stage, error) {
	if err := b.usePlatform("a template from this host's packages", arch.Native); err != nil {
		return nil, err
	}
	variant, layer, err := baseimage.EnsureVariant(ctx, baseimage.CacheDir, name, b.Log)
	if err != nil {
		return nil, err
	}
	s := b.FromLayers(filepath.Base(layer), func(_ context.Context, w io.Writer) error {
		file, err := os.Open(layer)
		if err != nil {
			return err
		}
		defer file.Close()
		_, err = io.Copy(w, file)
		return err
	})
	s.Env, s.User, s.Workdir, s.StartArgs, s.ReadyArgs = maps.Clone(baseimage.Env), baseimage.User, baseimage.Workdir, variant.Start, variant.Ready
	s.memoryBytes, s.image.workdir = variant.MemoryBytes, s.Workdir
	return s, nil
}
