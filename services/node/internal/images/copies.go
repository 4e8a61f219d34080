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
	evictEvery = time.Second
	// linger is how long after its use a session's second copy is kept.
	linger = 30 * time.Second
	// Below these shares of free space, over the reserve, those unused for staleAfter
	// go, and then all.
	roomy, tight = 0.2, 0.1
	staleAfter   = 10 * time.Minute
)

// Evict drops the node's copies of stored snapshots, until ctx ends. While there is
// room each session keeps one, to wake from and to compare its next upload with.
func (i *Images) Evict(ctx context.Context) {
	for rpc.Sleep(ctx, evictEvery) == nil {
		if err := i.evict(); err != nil {
			slog.Warn("could not drop copies of stored snapshots", "error", err)
		}
	}
}

func (i *Images) evict() error {
	space, err := i.Volume.Space()
	if err != nil {
		return err
	}
	copies, err := i.copies()
	hasOne := map[string]bool{}
	for _, c := range copies {
		wanted := !hasOne[c.SessionID] || time.Since(c.Used) < linger
		room := !space.Below(roomy) || (!space.Below(tight) && time.Since(c.Used) < staleAfter)
		if wanted && room && i.Volume.Snapshot(c.SessionID, c.SnapshotID).Exists() {
			hasOne[c.SessionID] = true
		} else {
			err = errors.Join(err, i.drop(c))
		}
	}
	return err
}

// copies lists those that were used last first.
func (i *Images) copies() ([]volume.Copy, error) {
	copies, err := i.Volume.Copies()
	slices.SortFunc(copies, func(a, b volume.Copy) int { return b.Used.Compare(a.Used) })
	return copies, err
}

func (i *Images) drop(c volume.Copy) error {
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.users[i.Volume.Snapshot(c.SessionID, c.SnapshotID)] > 0 {
		return nil
	}
	return i.Volume.RemoveCopy(c)
}

// keep keeps an image from being dropped, until release is called.
func (i *Images) keep(image volume.Image) (release func()) {
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.users == nil {
		i.users = map[volume.Image]int{}
	}
	i.users[image]++
	return func() {
		i.mu.Lock()
		defer i.mu.Unlock()
		if i.users[image]--; i.users[image] == 0 {
			delete(i.users, image)
		}
	}
}

// inUse takes an image, or the directory of a session's.
func (i *Images) inUse(dir volume.Image) bool {
	i.mu.Lock()
	defer i.mu.Unlock()
	for image := range i.users {
		if image == dir || filepath.Dir(string(image)) == string(dir) {
			return true
		}
	}
	return false
}

// markCopy may fail on a full disk. The snapshot then stays until it is deleted.
func (i *Images) markCopy(ref *nodev1.SnapshotRef) {
	if err := i.Volume.MarkCopy(ref.GetSessionId(), ref.GetSnapshotId()); err != nil {
		slog.Warn("could not note that a snapshot is stored", "snapshot", ref.GetSnapshotId(), "error", err)
	}
}

// neighbours returns the copy, if any, of another of the session's snapshots.
func (i *Images) neighbours(ref *nodev1.SnapshotRef) []*snapshotterv1.LocalImage {
	var newest volume.Copy
	ids, _ := i.Volume.SnapshotsOf(ref.GetSessionId())
	for _, id := range ids {
		if c, ok := i.Volume.Copy(ref.GetSessionId(), id); ok && id != ref.GetSnapshotId() && c.Used.After(newest.Used) {
			newest = c
		}
	}
	if newest.SnapshotID == "" {
		return nil
	}
	return []*snapshotterv1.LocalImage{i.snapshot(&nodev1.SnapshotRef{Organisation: ref.GetOrganisation(), SessionId: newest.SessionID, SnapshotId: newest.SnapshotID})}
}
