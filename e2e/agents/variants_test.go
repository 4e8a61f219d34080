//go:build long

package agents

import (
	"context"
	"io"

	"github.com/coppice/coppice/internal/baseimage"
)

func init() {
	prepare = func() error {
		for _, name := range []string{interpreter, "docker"} {
			if _, _, err := baseimage.EnsureVariant(context.Background(), baseimage.CacheDir, name, io.Discard); err != nil {
				return err
			}
		}
		return nil
	}
}
