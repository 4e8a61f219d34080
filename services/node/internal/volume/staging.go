package volume

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"os"
	"time"

	"github.com/coppice/coppice/internal/rpc"
)

const sweepEvery = 10 * time.Second

// Scratch lends use an empty staging directory.
func (v *Volume) Scratch(use func(Image) error) error {
	name := rand.Text()
	v.lent.Store(name, true)
	defer v.lent.Delete(name)
	dir := v.path("staging", name)
	if err := os.Mkdir(dir, 0o700); err != nil {
		return v.Explain(err)
	}
	defer removeTree(dir) //nolint:errcheck // What stays goes with the next sweep.
	if err := os.Chmod(dir, 0o770); err != nil {
		return err
	}
	return v.Explain(use(Image(dir)))
}

// SweepStaging removes left-over staging directories until ctx ends. One is left when the
// volume is too full to remove it, or when a plugin writes on after its call was cancelled.
func (v *Volume) SweepStaging(ctx context.Context) {
	for rpc.Sleep(ctx, sweepEvery) == nil {
		if err := v.sweepStaging(); err != nil {
			slog.Warn("could not remove an unfinished image yet", "error", err)
		}
	}
}

// sweepStaging keeps staging/ itself, since a full volume might not let it be made again.
func (v *Volume) sweepStaging() (err error) {
	found, _ := names(v.path("staging"))
	for _, name := range found {
		if _, lent := v.lent.Load(name); !lent {
			err = errors.Join(err, removeTree(v.path("staging", name)))
		}
	}
	return err
}
