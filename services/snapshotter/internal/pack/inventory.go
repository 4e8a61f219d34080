package pack

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
	"github.com/coppice/coppice/services/snapshotter/internal/seal"
)

// An upload looks for existing chunks in its relatives' packs, in the cached indexes, and in each
// owner's newest packs up to these limits.
const (
	recentPacks      = 256
	recentIndexBytes = maxCachedChunks / 4 * (seal.IDSize + 3)
)

// Inventory is the packs whose chunks one upload may reuse: those that were complete when it
// began, and neither damaged nor condemned.
type Inventory struct {
	*Reader
	packs map[bucket.Pack]*packInfo
}

type packInfo struct {
	hasData      bool
	damaged      bool
	size         uint64
	indexSize    uint64
	indexVersion string
	time         time.Time
}

// NewInventory lists the packs of the owners whose keys the reader has.
func (r *Reader) NewInventory(ctx context.Context, condemned func(bucket.Pack) bool) (*Inventory, error) {
	inventory := &Inventory{Reader: r, packs: map[bucket.Pack]*packInfo{}}
	for owner := range r.keys {
		for object, err := range r.objects.List(ctx, owner.Packs()) {
			if err != nil {
				return nil, err
			}
			inventory.addObject(object)
		}
	}
	for pack, found := range inventory.packs {
		x := r.shared.indexCache.index(pack)
		if x != nil && x.version != "" && x.version != found.indexVersion {
			r.shared.indexCache.remove(pack)
		}
		if !found.hasData || found.indexVersion == "" || found.damaged || condemned(pack) {
			delete(inventory.packs, pack)
		}
	}
	return inventory, nil
}

func (inv *Inventory) addObject(object *bucket.Object) {
	pack := bucket.PackIn(object.GetKey())
	if inv.packs[pack] == nil {
		inv.packs[pack] = &packInfo{}
	}
	switch found := inv.packs[pack]; object.GetKey() {
	case pack.Data():
		found.hasData, found.size, found.time = true, object.GetSize(), object.GetModifyTime().AsTime()
	case pack.Index():
		found.indexSize, found.indexVersion = object.GetSize(), object.GetVersion()
	case pack.Damaged():
		found.damaged = true
	}
}

// Intact returns those of packs that are in the inventory and have the size that their index
// gives.
func (inv *Inventory) Intact(ctx context.Context, packs []bucket.Pack) ([]bucket.Pack, error) {
	listed := slices.DeleteFunc(slices.Clone(packs), func(pack bucket.Pack) bool { return inv.packs[pack] == nil })
	var intact []bucket.Pack
	err := inv.eachIndex(ctx, listed, func(x *index) {
		if inv.isIntact(x) {
			intact = append(intact, x.pack)
		}
	})
	if seal.IsDamaged(err) {
		err = nil
	}
	return intact, err
}

// AllIntact reports whether Intact would return all of packs. It seldom needs their indexes.
func (inv *Inventory) AllIntact(ctx context.Context, packs []bucket.Pack) (bool, error) {
	unknown := slices.DeleteFunc(slices.Clone(packs), func(pack bucket.Pack) bool {
		found := inv.packs[pack]
		return found != nil && inv.shared.indexCache.summary(pack) == summary{found.indexVersion, found.size}
	})
	intact, err := inv.Intact(ctx, unknown)
	return len(intact) == len(unknown), err
}

// ExcludeSparse removes the packs of which an image used less than a quarter. The upload then
// stores those few chunks again, so that the old pack can be collected.
func (inv *Inventory) ExcludeSparse(ctx context.Context, uses map[bucket.Pack]uint32) error {
	err := inv.eachIndex(ctx, slices.Collect(maps.Keys(uses)), func(x *index) {
		if 4*int(uses[x.pack]) < len(x.ids) {
			delete(inv.packs, x.pack)
		}
	})
	if seal.IsDamaged(err) {
		return nil
	}
	return err
}

func (inv *Inventory) isIntact(x *index) bool {
	found := inv.packs[x.pack]
	return found != nil && found.size == x.packSize
}

// preloadIndexes loads the indexes of the newest packs into the cache.
func (inv *Inventory) preloadIndexes(ctx context.Context) error {
	byOwner := map[bucket.Owner][]bucket.Pack{}
	for pack := range inv.packs {
		byOwner[pack.Owner()] = append(byOwner[pack.Owner()], pack)
	}
	for _, packs := range byOwner {
		slices.SortFunc(packs, func(a, b bucket.Pack) int { return inv.packs[b].time.Compare(inv.packs[a].time) })
		n := 0
		for size := uint64(0); n < min(len(packs), recentPacks) && size < recentIndexBytes; n++ {
			size += inv.packs[packs[n]].indexSize
		}
		if _, err := inv.Intact(ctx, packs[:n]); err != nil {
			return err
		}
	}
	return nil
}
