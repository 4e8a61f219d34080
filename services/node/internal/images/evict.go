package images

import (
	"context"
	"errors"
	"log/slog"
	"path/filepath"
	"slices"
	"time"

	"github.com/coppice/coppice/internal/rpc"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	"github.com/coppice/coppice/services/node/internal/volume"
)

const (
	// The cache is examined every evictInterval while space is short, and otherwise every tidyInterval.
	evictInterval, tidyInterval = time.Second, 10 * time.Second
	// secondCopyTTL is how long a cached snapshot is kept if its session has a more recently used one.
	secondCopyTTL = 30 * time.Second
	// These are shares of free space above the reserve. Below the first, snapshots unused for
	// staleAfter are evicted. Below the second, all cached snapshots are.
	evictStaleBelow, evictAllBelow = 0.2, 0.1
	staleAfter                     = 10 * time.Minute
)

// Evict removes local copies of stored snapshots, until ctx ends. While there is room, each
// session keeps one, to restore from and to compare its next upload with.
func (i *Images) Evict(ctx context.Context) {
	for last := (time.Time{}); rpc.Sleep(ctx, evictInterval) == nil; {
		space, err := i.Volume.Space()
		if err == nil && (space.Below(evictStaleBelow) || time.Since(last) >= tidyInterval) {
			last, err = time.Now(), i.evict(space)
		}
		if err != nil {
			slog.Warn("could not evict local copies of stored snapshots", "error", err)
		}
	}
}

func (i *Images) evict(space volume.Space) error {
	cached, err := i.cachedByRecency()
	hasOne := map[string]bool{}
	for _, c := range cached {
		wanted := !hasOne[c.SessionID] || time.Since(c.LastUsed) < secondCopyTTL
		room := !space.Below(evictStaleBelow) || (!space.Below(evictAllBelow) && time.Since(c.LastUsed) < staleAfter)
		if wanted && room && i.Volume.Snapshot(c.SessionID, c.SnapshotID).Exists() {
			hasOne[c.SessionID] = true
		} else {
			err = errors.Join(err, i.removeUnlessPinned(c))
		}
	}
	return err
}

// cachedByRecency lists the cached snapshots, most recently used first.
func (i *Images) cachedByRecency() ([]volume.CachedSnapshot, error) {
	cached, err := i.Volume.ListCached()
	slices.SortFunc(cached, func(a, b volume.CachedSnapshot) int { return b.LastUsed.Compare(a.LastUsed) })
	return cached, err
}

func (i *Images) removeUnlessPinned(c volume.CachedSnapshot) error {
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.pins[i.Volume.Snapshot(c.SessionID, c.SnapshotID)] > 0 {
		return nil
	}
	return i.Volume.RemoveCached(c)
}

// pin prevents an image's eviction until release is called.
func (i *Images) pin(image volume.Image) (release func()) {
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.pins == nil {
		i.pins = map[volume.Image]int{}
	}
	i.pins[image]++
	return func() {
		i.mu.Lock()
		defer i.mu.Unlock()
		if i.pins[image]--; i.pins[image] == 0 {
			delete(i.pins, image)
		}
	}
}

// inUse reports whether an image, or any image in a session's directory, is pinned.
func (i *Images) inUse(dir volume.Image) bool {
	i.mu.Lock()
	defer i.mu.Unlock()
	for image := range i.pins {
		if image == dir || filepath.Dir(string(image)) == string(dir) {
			return true
		}
	}
	return false
}

// markCached may fail on a full disk. The snapshot then stays until it is deleted.
func (i *Images) markCached(ref *nodev1.SnapshotRef) {
	if err := i.Volume.MarkCached(ref.GetSessionId(), ref.GetSnapshotId()); err != nil {
		slog.Warn("could not record that a snapshot is stored", "snapshot", ref.GetSnapshotId(), "error", err)
	}
}

// latestCachedSibling returns the session's most recently used other cached snapshot, if any.
func (i *Images) latestCachedSibling(ref *nodev1.SnapshotRef) []*snapshotterv1.LocalImage {
	var newest volume.CachedSnapshot
	ids, _ := i.Volume.SnapshotsOf(ref.GetSessionId())
	for _, id := range ids {
		if c, ok := i.Volume.Cached(ref.GetSessionId(), id); ok && id != ref.GetSnapshotId() && c.LastUsed.After(newest.LastUsed) {
			newest = c
		}
	}
	if newest.SnapshotID == "" {
		return nil
	}
	return []*snapshotterv1.LocalImage{i.snapshot(&nodev1.SnapshotRef{Organisation: ref.GetOrganisation(), SessionId: newest.SessionID, SnapshotId: newest.SnapshotID})}
}
