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

	storedv1 "github.com/coppice/coppice/proto/coppice/stored/v1"
	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
	"github.com/coppice/coppice/services/snapshotter/internal/seal"
)

const (
	// settle lets a burst of deletes share one collection.
	settle = 500 * time.Millisecond
	// period finds what a host that died has left.
	period     = time.Hour
	retryAfter = time.Minute
	// restFactor keeps a large bucket from being scanned without a pause.
	restFactor, maxRest = 4, 10 * time.Minute
	// maxCondemned keeps small the object that every upload reads.
	maxCondemned  = 20_000
	manifestReads = 8
)

// Collector collects a bucket's garbage.
type Collector struct {
	// Census must see what is uploaded.
	Census *Census

	objects *bucket.Bucket
	wake    chan struct{}
	// waited is the time spent waiting for uploads, in nanoseconds. It earns no rest.
	waited atomic.Int64
}

// NewCollector returns a collector that does nothing until it is run.
func NewCollector(objects *bucket.Bucket) *Collector {
	census := &Census{Backend: objects.Backend, written: map[string]written{}}
	return &Collector{Census: census, objects: objects, wake: make(chan struct{}, 1)}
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
	for rest := settle; sleep(ctx, rest) == nil; {
		start, next := time.Now(), period
		if err := c.Collect(ctx); err != nil && ctx.Err() == nil {
			slog.Warn("could not collect garbage", "error", err)
			next = retryAfter
		}
		worked := time.Since(start) - time.Duration(c.waited.Swap(0))
		rested := time.Now().Add(min(restFactor*worked, maxRest))
		select {
		case <-c.wake:
		case <-time.After(next):
		case <-ctx.Done():
		}
		rest = max(settle, time.Until(rested))
	}
}

// Collect finishes any collection under way, whoever began it, and does its own.
func (c *Collector) Collect(ctx context.Context) error {
	for again := true; ; {
		state, version, err := readCollection(ctx, c.objects)
		// Asked after the state is read: an upload to the successor that begins later
		// reads that state too.
		if _, err := c.objects.Version(ctx, bucket.Successor); err == nil {
			slog.Warn("collecting no garbage while the storage is being changed")
			return nil
		} else if !errors.Is(err, bucket.ErrAbsent) {
			return err
		}
		switch {
		case seal.IsDamaged(err):
			slog.Warn("starting garbage collection afresh", "error", err)
			err = c.advance(ctx, version, nil, false)
		case err != nil:
		case state.GetDoomed():
			err = c.sweep(ctx, state, version)
		case len(state.GetPacks()) > 0:
			err = c.judge(ctx, state, version)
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

// condemn keeps new uploads off the packs that look unneeded, and reports whether
// it has to be done again.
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
	if c.Census.settle(began, sizes, unneeded); len(unneeded) == 0 {
		return false, nil
	}
	err = c.advance(ctx, version, unneeded[:min(len(unneeded), maxCondemned)], false)
	return err != nil || len(unneeded) > maxCondemned, err
}

// judge dooms the condemned packs that earlier uploads turn out not to need.
func (c *Collector) judge(ctx context.Context, state *storedv1.Collection, version string) error {
	unneeded, err := c.unneeded(ctx, state.GetPacks())
	if err != nil {
		return err
	}
	return c.advance(ctx, version, unneeded, true)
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
	return c.advance(ctx, version, nil, false)
}

// unneeded returns those of packs that no manifest names, once the uploads that
// are under way have ended.
func (c *Collector) unneeded(ctx context.Context, packs []string) ([]string, error) {
	began := time.Now()
	err := outwaitLeases(ctx, c.objects)
	if c.waited.Add(int64(time.Since(began))); err != nil || len(packs) == 0 {
		return nil, err
	}
	var mu sync.Mutex
	needed, spared := map[string]bool{}, map[bucket.Owner]bool{}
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
				// It may be restored from a backup, and could name any of these.
				slog.Warn("keeping the garbage of a damaged image's owner until the image is deleted", "error", err)
				spared[bucket.OwnerIn(object.GetKey())], spared[bucket.Operator] = true, true
				return nil
			}
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	return slices.DeleteFunc(packs, func(pack string) bool { return needed[pack] || spared[bucket.Pack(pack).Owner()] }), nil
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

func (c *Collector) advance(ctx context.Context, version string, packs []string, doomed bool) error {
	object, err := seal.Encode(bucket.Collection, &storedv1.Collection{Nonce: rand.Text(), Packs: packs, Doomed: doomed})
	if err == nil {
		_, err = c.objects.Swap(ctx, bucket.Collection, version, object)
	}
	return err
}

func readCollection(ctx context.Context, objects *bucket.Bucket) (*storedv1.Collection, string, error) {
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
