// Package garbage deletes the packs that no manifest needs, while any number of
// snapshotters use the bucket. docs/storage.md gives the protocol.
package garbage

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/coppice/coppice/internal/rpc"
	storedv1 "github.com/coppice/coppice/proto/coppice/stored/v1"
	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
	"github.com/coppice/coppice/services/snapshotter/internal/seal"
)

const (
	// debounce lets a burst of deletes share one collection.
	debounce = 500 * time.Millisecond
	// collectEvery is the interval of the periodic collection, which finds what a crashed host has
	// left.
	collectEvery = time.Hour
	retryAfter   = time.Minute
	// After a collection, the collector pauses for pauseFactor times as long as it took, so that a
	// large bucket is not scanned continuously.
	pauseFactor, maxPause = 4, 10 * time.Minute
	// maxCondemned bounds the size of the state object, which every upload reads.
	maxCondemned  = 20_000
	manifestReads = 8
)

// Collector collects a bucket's garbage.
type Collector struct {
	// Usage must be the backend of all uploads, so that it counts them.
	Usage *Usage

	objects *bucket.Bucket
	wake    chan struct{}
	// waited is the time spent waiting for uploads, in nanoseconds. It does not lengthen the
	// pause.
	waited atomic.Int64
}

// NewCollector returns a collector that does nothing until it is run.
func NewCollector(objects *bucket.Bucket) *Collector {
	usage := &Usage{Backend: objects.Backend, written: map[string]writtenObject{}}
	return &Collector{Usage: usage, objects: objects, wake: make(chan struct{}, 1)}
}

// Wake asks for a collection soon.
func (c *Collector) Wake() {
	select {
	case c.wake <- struct{}{}:
	default:
	}
}

// Run collects at once, when woken and from time to time, until ctx ends.
func (c *Collector) Run(ctx context.Context) {
	for pause := debounce; rpc.Sleep(ctx, pause) == nil; {
		start, next := time.Now(), collectEvery
		if err := c.Collect(ctx); err != nil && ctx.Err() == nil {
			slog.Warn("could not collect garbage", "error", err)
			next = retryAfter
		}
		worked := time.Since(start) - time.Duration(c.waited.Swap(0))
		pauseEnd := time.Now().Add(min(pauseFactor*worked, maxPause))
		select {
		case <-c.wake:
		case <-time.After(next):
		case <-ctx.Done():
		}
		pause = max(debounce, time.Until(pauseEnd))
	}
}

// Collect finishes the collection in progress, even if another host began it, and then runs a new
// one.
func (c *Collector) Collect(ctx context.Context) error {
	for again := true; ; {
		state, version, err := readState(ctx, c.objects)
		// Check for a migration after reading the state. An upload to the new bucket that begins
		// later then sees that state too.
		if _, err := c.objects.Version(ctx, bucket.Successor); err == nil {
			slog.Warn("skipping garbage collection during a storage migration")
			return nil
		} else if !errors.Is(err, bucket.ErrAbsent) {
			return err
		}
		switch {
		case seal.IsDamaged(err):
			slog.Warn("the garbage collector's state is damaged, so it starts over", "error", err)
			err = c.writeState(ctx, version, nil, false)
		case err != nil:
		case state.GetDoomed():
			err = c.sweep(ctx, state, version)
		case len(state.GetPacks()) > 0:
			err = c.confirm(ctx, state, version)
		case again:
			again, err = c.condemn(ctx, version)
		default:
			return nil
		}
		if err != nil && !errors.Is(err, bucket.ErrConflict) {
			return err
		}
	}
}

// condemn marks the packs that look unneeded, so that new uploads do not reuse them. It reports
// whether another round is needed.
func (c *Collector) condemn(ctx context.Context, version string) (bool, error) {
	began, packs, sizes := time.Now(), map[string]bool{}, map[string]uint64{}
	for object, err := range c.objects.List(ctx, bucket.Packs) {
		if err != nil {
			return false, err
		}
		packs[string(bucket.PackIn(object.GetKey()))], sizes[object.GetKey()] = true, object.GetSize()
	}
	unneeded, err := c.unneeded(ctx, slices.Collect(maps.Keys(packs)))
	if err != nil {
		return false, err
	}
	if c.Usage.setListing(began, sizes, unneeded); len(unneeded) == 0 {
		return false, nil
	}
	err = c.writeState(ctx, version, unneeded[:min(len(unneeded), maxCondemned)], false)
	return err != nil || len(unneeded) > maxCondemned, err
}

// confirm marks for deletion the condemned packs that are still unneeded once the earlier uploads
// have finished.
func (c *Collector) confirm(ctx context.Context, state *storedv1.Collection, version string) error {
	unneeded, err := c.unneeded(ctx, state.GetPacks())
	if err != nil {
		return err
	}
	return c.writeState(ctx, version, unneeded, true)
}

func (c *Collector) sweep(ctx context.Context, state *storedv1.Collection, version string) error {
	var keys []string
	for _, name := range state.GetPacks() {
		pack := bucket.Pack(name)
		keys = append(keys, pack.Index(), pack.Data(), pack.Damaged())
	}
	if err := c.objects.Delete(ctx, keys...); err != nil {
		return err
	}
	slog.Debug("collected garbage", "packs", len(state.GetPacks()))
	return c.writeState(ctx, version, nil, false)
}

// unneeded waits for the running uploads, and then returns those of packs that no manifest lists.
func (c *Collector) unneeded(ctx context.Context, packs []string) ([]string, error) {
	began := time.Now()
	err := waitForLeases(ctx, c.objects)
	if c.waited.Add(int64(time.Since(began))); err != nil || len(packs) == 0 {
		return nil, err
	}
	var mu sync.Mutex
	needed, skippedOwners := map[string]bool{}, map[bucket.Owner]bool{}
	group, reading := errgroup.WithContext(ctx)
	group.SetLimit(manifestReads)
	for object, err := range c.objects.List(reading, bucket.Images) {
		if err != nil {
			return nil, errors.Join(group.Wait(), err)
		}
		if !strings.HasSuffix(object.GetKey(), bucket.ManifestSuffix) {
			continue
		}
		group.Go(func() error {
			list, err := c.readPackList(reading, object.GetKey())
			mu.Lock()
			defer mu.Unlock()
			for _, pack := range list {
				needed[pack] = true
			}
			if seal.IsDamaged(err) {
				// The manifest may be restored from a backup, and could need any pack of these
				// owners.
				slog.Warn("a manifest is damaged, so its owner's garbage is kept until that image is deleted", "error", err)
				skippedOwners[bucket.OwnerIn(object.GetKey())], skippedOwners[bucket.Operator] = true, true
				return nil
			}
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	return slices.DeleteFunc(packs, func(pack string) bool { return needed[pack] || skippedOwners[bucket.Pack(pack).Owner()] }), nil
}

func (c *Collector) readPackList(ctx context.Context, key string) ([]string, error) {
	object, _, err := seal.Get(ctx, c.objects, key)
	if errors.Is(err, bucket.ErrAbsent) {
		return nil, nil
	}
	var list storedv1.PackList
	if err == nil {
		err = seal.Decode(key, object, &list)
	}
	return list.GetPacks(), err
}

func (c *Collector) writeState(ctx context.Context, version string, packs []string, doomed bool) error {
	object, err := seal.Encode(bucket.Collection, &storedv1.Collection{Nonce: rand.Text(), Packs: packs, Doomed: doomed})
	if err == nil {
		_, err = c.objects.Swap(ctx, bucket.Collection, version, object)
	}
	return err
}

func readState(ctx context.Context, objects *bucket.Bucket) (*storedv1.Collection, string, error) {
	state := &storedv1.Collection{}
	object, version, err := seal.Get(ctx, objects, bucket.Collection)
	if errors.Is(err, bucket.ErrAbsent) {
		return state, "", nil
	}
	if err == nil {
		err = seal.Decode(bucket.Collection, object, state)
	}
	return state, version, err
}
