package pack

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
	"github.com/coppice/coppice/services/snapshotter/internal/seal"
)

// Beside the packs of its relatives and those in the catalog, an upload looks for
// its chunks in each owner's newest packs, as far as these limits go.
const (
	recentPacks      = 256
	recentIndexBytes = catalogChunks / 4 * (seal.IDSize + 3)
)

// Stock is the packs that one upload may rely on: those that were whole when it
// began, and neither damaged nor condemned.
type Stock struct {
	*Reader
	packs map[bucket.Pack]*stocked
}

type stocked struct {
	hasData      bool
	damaged      bool
	size         uint64
	indexSize    uint64
	indexVersion string
	time         time.Time
}

// TakeStock lists the packs of the reader's owners.
func (r *Reader) TakeStock(ctx context.Context, condemned func(bucket.Pack) bool) (*Stock, error) {
	stock := &Stock{Reader: r, packs: map[bucket.Pack]*stocked{}}
	for owner := range r.keys {
		for object, err := range r.objects.List(ctx, owner.Packs()) {
			if err != nil {
				return nil, err
			}
			stock.note(object)
		}
	}
	for pack, found := range stock.packs {
		x := r.shelf.catalog.index(pack)
		if x != nil && x.version != "" && x.version != found.indexVersion {
			r.shelf.catalog.forget(pack)
		}
		if !found.hasData || found.indexVersion == "" || found.damaged || condemned(pack) {
			delete(stock.packs, pack)
		}
	}
	return stock, nil
}

func (s *Stock) note(object *bucket.Object) {
	pack := bucket.PackIn(object.GetKey())
	if s.packs[pack] == nil {
		s.packs[pack] = &stocked{}
	}
	switch found := s.packs[pack]; object.GetKey() {
	case pack.Data():
		found.hasData, found.size, found.time = true, object.GetSize(), object.GetModifyTime().AsTime()
	case pack.Index():
		found.indexSize, found.indexVersion = object.GetSize(), object.GetVersion()
	case pack.Damaged():
		found.damaged = true
	}
}

// Sound returns those of packs that are in stock, and as long as their indexes say.
func (s *Stock) Sound(ctx context.Context, packs []bucket.Pack) ([]bucket.Pack, error) {
	listed := slices.DeleteFunc(slices.Clone(packs), func(pack bucket.Pack) bool { return s.packs[pack] == nil })
	var sound []bucket.Pack
	err := s.eachIndex(ctx, listed, func(x *index) {
		if s.holds(x) {
			sound = append(sound, x.pack)
		}
	})
	if seal.IsDamaged(err) {
		err = nil
	}
	return sound, err
}

// PassOverSparse takes out of stock the packs of which an image used less than a
// quarter. The few chunks are then stored anew, and so no longer keep the many from
// being collected.
func (s *Stock) PassOverSparse(ctx context.Context, uses map[bucket.Pack]uint32) error {
	err := s.eachIndex(ctx, slices.Collect(maps.Keys(uses)), func(x *index) {
		if 4*int(uses[x.pack]) < len(x.ids) {
			delete(s.packs, x.pack)
		}
	})
	if seal.IsDamaged(err) {
		return nil
	}
	return err
}

func (s *Stock) holds(x *index) bool {
	found := s.packs[x.pack]
	return found != nil && found.size == x.packSize
}

// recall brings the indexes of the newest packs into the catalog.
func (s *Stock) recall(ctx context.Context) error {
	byOwner := map[bucket.Owner][]bucket.Pack{}
	for pack := range s.packs {
		byOwner[pack.Owner()] = append(byOwner[pack.Owner()], pack)
	}
	for _, packs := range byOwner {
		slices.SortFunc(packs, func(a, b bucket.Pack) int { return s.packs[b].time.Compare(s.packs[a].time) })
		n := 0
		for size := uint64(0); n < min(len(packs), recentPacks) && size < recentIndexBytes; n++ {
			size += s.packs[packs[n]].indexSize
		}
		if _, err := s.Sound(ctx, packs[:n]); err != nil {
			return err
		}
	}
	return nil
}
