package pool

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/coppice/coppice/services/node/internal/sandbox"
	"github.com/coppice/coppice/services/node/internal/volume"
)

const (
	// maxBases is how many booted templates are kept, unless more are in use.
	maxBases = 16
	// inUseFor is how long after its last use a launch may still be reading a base.
	inUseFor = 10 * time.Minute
)

// base returns a full snapshot of the operator's template, freshly booted at the shape's size.
// The first call builds it.
func (p *Pool) base(ctx context.Context, shape shape) (volume.Image, error) {
	key := fmt.Sprintf("%x", sha256.Sum256(fmt.Append(nil, shape, p.host.Driver.Host.Key, p.host.Runtimes.Installed, p.host.Driver.BootDigest, p.guestDigest)))[:32]
	base := p.host.Volume.Base(key)
	_, err, _ := p.building.Do(key, func() (any, error) {
		if base.Exists() {
			return nil, os.Chtimes(string(base), time.Time{}, time.Now())
		}
		defer p.evictBases()
		return nil, p.buildBase(context.WithoutCancel(ctx), shape, base)
	})
	return base, err
}

func (p *Pool) buildBase(ctx context.Context, shape shape, base volume.Image) error {
	template, err := p.images.Template(ctx, shape.templateDigest)
	if err != nil {
		return err
	}
	return p.host.Volume.WithStagingDir(func(sized volume.Image) error {
		if err := p.host.Volume.CloneDisk(template, sized); err != nil {
			return err
		}
		if err := sized.Resize(ctx, shape.diskBytes); err != nil {
			return err
		}
		if !p.host.Driver.GetGuestKernel() {
			return p.warmAndCapture(ctx, shape.spec(sized), base)
		}
		// A virtual machine loads its memory on demand. Restoring it once shows its driver which pages to read ahead.
		return p.host.Volume.WithStagingDir(func(parent volume.Image) error {
			booted := volume.Image(filepath.Join(string(parent), "booted"))
			if err := p.warmAndCapture(ctx, shape.spec(sized), booted); err != nil {
				return err
			}
			restored := shape.spec(booted)
			restored.WithMemory = true
			return p.warmAndCapture(ctx, restored, base)
		})
	})
}

func (p *Pool) warmAndCapture(ctx context.Context, spec sandbox.Spec, target volume.Image) error {
	launched, err := p.host.Launch(ctx, spec)
	if err != nil {
		return err
	}
	defer launched.Discard()
	if err := launched.WarmUp(ctx); err != nil {
		return err
	}
	if err := launched.Pause(ctx, 0, 0); err != nil {
		return err
	}
	_, err = launched.Capture(ctx, target, true)
	return err
}

// dropOldBases removes the bases of a runtime build that is no longer installed.
func (p *Pool) dropOldBases() {
	keys, err := p.host.Volume.Bases()
	for _, key := range keys {
		if info, _ := p.host.Volume.Base(key).Info(); info.GetRuntimeDigest() != p.host.Runtimes.Installed {
			err = errors.Join(err, p.host.Volume.Remove(p.host.Volume.Base(key)))
		}
	}
	if err != nil {
		slog.Warn("could not remove old bases", "error", err)
	}
}

// evictBases removes the least recently used bases.
func (p *Pool) evictBases() {
	keys, err := p.host.Volume.Bases()
	used := map[string]time.Time{}
	for _, key := range keys {
		if stat, err := os.Stat(string(p.host.Volume.Base(key))); err == nil {
			used[key] = stat.ModTime()
		}
	}
	slices.SortFunc(keys, func(a, b string) int { return used[b].Compare(used[a]) })
	for _, key := range keys[min(len(keys), maxBases):] {
		if err == nil && time.Since(used[key]) > inUseFor {
			err = p.host.Volume.Remove(p.host.Volume.Base(key))
		}
	}
	if err != nil {
		slog.Warn("could not remove old bases", "error", err)
	}
}
