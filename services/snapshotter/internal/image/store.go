package image

import (
	"context"
	"errors"
	"os"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	storedv1 "github.com/coppice/coppice/proto/coppice/stored/v1"
	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
	"github.com/coppice/coppice/services/snapshotter/internal/garbage"
	"github.com/coppice/coppice/services/snapshotter/internal/pace"
	"github.com/coppice/coppice/services/snapshotter/internal/pack"
)

// upload is one Store.
type upload struct {
	*transfer
	stock    *pack.Stock
	writer   *pack.Writer
	manifest *manifest
	// positions is where each pack is in the manifest's list.
	positions map[bucket.Pack]uint32
	window    []byte
	pace      pace.Pace
	// background uploads have the time to leave sparse packs behind.
	background bool
}

// Store uploads an image, and says how many bytes that took. One that is stored
// already is left as it is, unless it is known to be damaged.
func (r *Repository) Store(ctx context.Context, image Local, relatives []Local) (uint64, error) {
	return (&upload{transfer: r.newTransfer(), pace: pace.Foreground}).store(ctx, image, relatives)
}

// StoreInBackground is Store for when nobody waits.
func (r *Repository) StoreInBackground(ctx context.Context, image Local, relatives []Local) (uint64, error) {
	return (&upload{transfer: r.newTransfer(), pace: pace.Background, background: true}).store(ctx, image, relatives)
}

func (u *upload) store(ctx context.Context, image Local, relatives []Local) (uint64, error) {
	u.manifest, u.positions = &manifest{key: image.key()}, map[bucket.Pack]uint32{}
	defer u.close()
	key, err := u.repository.keyring.Ensure(ctx, image.Owner)
	if err != nil {
		return 0, err
	}
	u.keys[image.Owner] = key
	if err := u.offerTemplates(ctx); err != nil {
		return 0, err
	}

	// The lease is bookkeeping, and does not count as uploaded.
	lease, err := garbage.TakeLease(ctx, u.repository.objects, image.key())
	if err != nil {
		return 0, err
	}
	defer lease.Release()
	// The manifest is read first, so that the stock has the packs of one that is there.
	existing, version, err := u.readManifest(ctx, image.Ref)
	if err := unlessLost(err); err != nil {
		return 0, err
	}
	if u.stock, err = u.reader.TakeStock(ctx, lease.Condemned); err != nil {
		return 0, err
	}
	if whole, err := u.isWhole(ctx, existing); err != nil {
		return 0, err
	} else if whole {
		return 0, lease.Check(ctx)
	}

	if err := u.sendChunks(ctx, image, relatives); err != nil {
		return 0, err
	}
	if err := u.sendManifest(ctx, image, version, lease); err != nil {
		return 0, err
	}
	return u.objects.Uploaded.Load(), lease.Check(ctx)
}

func (u *upload) isWhole(ctx context.Context, m *manifest) (bool, error) {
	if m == nil {
		return false, nil
	}
	sound, err := u.stock.Sound(ctx, m.packs)
	return len(sound) == len(m.packs), err
}

func (u *upload) sendChunks(ctx context.Context, image Local, relatives []Local) error {
	root, err := os.OpenRoot(image.Dir)
	if err != nil {
		return err
	}
	defer root.Close()
	if err := scan(root, u.manifest); err != nil {
		return err
	}
	if err := u.openRelatives(ctx, image, relatives); err != nil {
		return err
	}
	if u.background && len(u.relatives) > 0 {
		if err := u.stock.PassOverSparse(ctx, u.relatives[0].manifest.usesOf(image.Owner)); err != nil {
			return err
		}
	}
	if u.writer, err = u.stock.NewWriter(ctx, image.Owner, u.pace); err != nil {
		return err
	}
	defer u.writer.Close()
	u.window = make([]byte, windowSize)
	for _, file := range u.manifest.GetFiles() {
		if err := u.sendFile(ctx, root, file); err != nil {
			return err
		}
	}
	// A directory that was being deleted would have been scanned only in part.
	var after manifest
	if err := scan(root, &after); err != nil {
		return err
	}
	if !slices.EqualFunc(after.GetFiles(), u.manifest.GetFiles(), func(a, b *storedv1.File) bool {
		return a.GetPath() == b.GetPath() && a.GetSize() == b.GetSize()
	}) {
		return status.Errorf(codes.FailedPrecondition, "the files in %s changed while they were being stored", image.Dir)
	}
	return u.writer.Flush()
}

// sendManifest replaces that version, or for "" nothing.
func (u *upload) sendManifest(ctx context.Context, image Local, version string, lease *garbage.Lease) error {
	object, err := u.manifest.encode(u.keys[image.Owner])
	if err != nil {
		return err
	}
	if err := lease.Check(ctx); err != nil {
		return err
	}
	if _, err = u.objects.Swap(ctx, image.key(), version, object); !errors.Is(err, bucket.ErrConflict) {
		return err
	}
	// Another Store of the same image was quicker, or this one's answer was lost.
	// The first manifest stands if it can be relied on, and else ours replaces it.
	winner, version, err := u.readManifest(ctx, image.Ref)
	if err := unlessLost(err); err != nil {
		return err
	}
	if u.stock, err = u.reader.TakeStock(ctx, lease.Condemned); err != nil {
		return err
	}
	if whole, err := u.isWhole(ctx, winner); whole || err != nil {
		return err
	}
	if _, err = u.objects.Swap(ctx, image.key(), version, object); errors.Is(err, bucket.ErrConflict) {
		return status.Errorf(codes.Unavailable, "others are writing %s at the same time: try again", image.key())
	}
	return err
}

// addSegment records a segment whose pieces are in order, and stores its recipe.
func (u *upload) addSegment(file *storedv1.File, start int64, pieces []piece) error {
	recipe, err := encodeRecipe(pieces, start)
	if err != nil {
		return err
	}
	refs, err := u.writer.Add([][]byte{recipe})
	if err != nil {
		return err
	}
	u.repository.recipes.Add(refs[0].ID, recipe)

	segment := &storedv1.Segment{Number: uint32(start / segmentSize), Recipe: refs[0].ID[:]}
	listed := map[bucket.Pack]bool{}
	list := func(p bucket.Pack) {
		if _, ok := u.positions[p]; !ok {
			u.positions[p] = uint32(len(u.manifest.packs))
			u.manifest.packs, u.manifest.PackUses = append(u.manifest.packs, p), append(u.manifest.PackUses, 0)
		}
		u.manifest.PackUses[u.positions[p]]++
		if !listed[p] {
			listed[p], segment.Packs = true, append(segment.Packs, u.positions[p])
		}
	}
	list(refs[0].Pack)
	for _, p := range pieces {
		list(p.Pack)
	}
	file.Segments = append(file.Segments, segment)
	return nil
}
