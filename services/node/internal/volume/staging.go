package volume

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"os"
	"time"

	"github.com/coppice/coppice/internal/rpc"
)

const sweepInterval = 10 * time.Second

// WithStagingDir calls use with an empty staging directory, and removes the directory afterwards.
func (v *Volume) WithStagingDir(use func(Image) error) error {
	dir, remove, err := v.newStagingDir()
	if err != nil {
		return err
	}
	defer remove()
	return v.ExplainFullDisk(use(dir))
}

func (v *Volume) newStagingDir() (_ Image, remove func(), _ error) {
	name := rand.Text()
	v.stagingInUse.Store(name, true)
	dir := v.path("staging", name)
	remove = func() {
		_ = v.removeTree(dir) // The next sweep removes what is left.
		v.stagingInUse.Delete(name)
	}
	if err := cmp.Or(os.Mkdir(dir, 0o700), os.Chmod(dir, 0o770)); err != nil {
		remove()
		return "", nil, v.ExplainFullDisk(err)
	}
	return Image(dir), remove, nil
}

// SweepStaging removes left-over staging directories until ctx ends. One is left when the
// volume is too full to remove it, or when a plugin writes on after its call was cancelled.
func (v *Volume) SweepStaging(ctx context.Context) {
	for rpc.Sleep(ctx, sweepInterval) == nil {
		if err := v.sweepStaging(); err != nil {
			slog.Warn("could not remove an unfinished image yet", "error", err)
		}
	}
}

// sweepStaging keeps staging/ itself, because it might be impossible to recreate on a full volume.
func (v *Volume) sweepStaging() (err error) {
	found, _ := names(v.path("staging"))
	for _, name := range found {
		if _, inUse := v.stagingInUse.Load(name); !inUse {
			err = errors.Join(err, v.removeTree(v.path("staging", name)))
		}
	}
	return err
}
