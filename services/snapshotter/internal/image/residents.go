package image

import (
	"context"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
)

const (
	// maxResidents with sampledPacks each take about 5 MiB of memory.
	maxResidents = 4096
	sampledPacks = 16
	// moveTimeout is how long a fetched directory may take to appear in its final place.
	moveTimeout, movePoll = 2 * time.Second, 5 * time.Millisecond
)

// residents remembers the images that this process has stored or fetched, so that a fetch finds a
// relative that its caller does not know of, such as another template made from the same image.
// Images that use the same packs are related.
type residents struct {
	mu     sync.Mutex
	recent *simplelru.LRU[Ref, *resident]
}

type resident struct {
	Local
	// sample is some of the owner's packs that the image uses, and packs counts them all.
	sample []bucket.Pack
	packs  int
	// fetching is closed when the fetch ends, and is nil from then on.
	fetching chan struct{}
	// due is when the directory must be there.
	due time.Time
}

func newResidents() (*residents, error) {
	recent, err := simplelru.NewLRU[Ref, *resident](maxResidents, nil)
	return &residents{recent: recent}, err
}

func newResident(image Local, m *manifest) *resident {
	// Packs have random names, so the first few are a fair sample.
	own := slices.DeleteFunc(slices.Sorted(slices.Values(m.packs)), func(p bucket.Pack) bool { return p.Owner() != image.Owner })
	return &resident{Local: image, sample: slices.Clone(own[:min(len(own), sampledPacks)]), packs: len(own)}
}

// addStored remembers an image that is on this host.
func (r *residents) addStored(image Local, m *manifest) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.recent.Add(image.Ref, newResident(image, m))
}

// beginFetch returns the nearest relative of an image, if it has one. It waits for a close one that
// is still being fetched, so that many fetches at once download what they share only once. The
// caller must call end, after which image.Dir will soon hold the image if the fetch has succeeded.
func (r *residents) beginFetch(ctx context.Context, image Local, m *manifest) (relatives []Local, end func(fetched bool)) {
	this := newResident(image, m)
	this.fetching = make(chan struct{})
	r.mu.Lock()
	// A fetch waits only for one that began earlier, so none waits for itself.
	nearest := r.nearestLocked(image.Ref, m, true)
	r.recent.Add(image.Ref, this)
	r.mu.Unlock()

	for nearest != nil && ctx.Err() == nil {
		if r.await(ctx, nearest) {
			relatives = []Local{nearest.Local}
			break
		}
		// It has failed or been deleted. By now, other fetches may be waiting for this one.
		r.mu.Lock()
		nearest = r.nearestLocked(image.Ref, m, false)
		r.mu.Unlock()
	}
	return relatives, func(fetched bool) {
		r.mu.Lock()
		defer r.mu.Unlock()
		if fetched {
			this.due = time.Now().Add(moveTimeout)
		}
		close(this.fetching)
		this.fetching = nil
	}
}

func (r *residents) nearestLocked(ref Ref, m *manifest, mayWait bool) (nearest *resident) {
	wanted := map[bucket.Pack]bool{}
	for _, p := range m.packs {
		wanted[p] = true
	}
	best := 0
	for _, other := range r.recent.Values() {
		if other.Owner != ref.Owner || other.Ref == ref {
			continue
		}
		hits := 0
		for _, p := range other.sample {
			if wanted[p] {
				hits++
			}
		}
		shared := hits * other.packs / max(len(other.sample), 1)
		switch {
		case shared <= best:
		case other.fetching != nil:
			// Waiting pays only if most of that download is needed here, and no other image has as much.
			if mayWait && 2*hits >= len(other.sample) && shared > 2*best {
				nearest, best = other, (shared+1)/2
			}
		case other.exists() || time.Now().Before(other.due):
			nearest, best = other, shared
		default:
			r.recent.Remove(other.Ref)
		}
	}
	return nearest
}

// await reports whether an image is on this host, once any fetch of it has ended.
func (r *residents) await(ctx context.Context, other *resident) bool {
	r.mu.Lock()
	fetching := other.fetching
	r.mu.Unlock()
	if fetching != nil {
		select {
		case <-fetching:
		case <-ctx.Done():
			return false
		}
	}
	for !other.exists() {
		if time.Now().After(other.due) || rpc.Sleep(ctx, movePoll) != nil {
			return false
		}
	}
	return true
}

func (r *resident) exists() bool {
	_, err := os.Stat(r.Dir)
	return err == nil
}
