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
	"github.com/coppice/coppice/services/snapshotter/internal/pack"
	"github.com/coppice/coppice/services/snapshotter/internal/workers"
)

// upload is the state of one Store.
type upload struct {
	*transfer
	inventory *pack.Inventory
	writer    *pack.Writer
	manifest  *manifest
	// positions is where each pack is in the manifest's list.
	positions map[bucket.Pack]uint32
	window    []byte
	run       workers.Runner
	// background uploads have time to store chunks again that are in sparse packs.
	background bool
}

// Store uploads an image, and returns the number of bytes uploaded. An image that is already
// stored is left alone, unless it is known to be damaged.
func (r *Repository) Store(ctx context.Context, image Local, relatives []Local) (uint64, error) {
	return (&upload{transfer: r.newTransfer(), run: workers.Foreground}).store(ctx, image, relatives)
}

// StoreInBackground is Store at low priority.
func (r *Repository) StoreInBackground(ctx context.Context, image Local, relatives []Local) (uint64, error) {
	return (&upload{transfer: r.newTransfer(), run: workers.Background, background: true}).store(ctx, image, relatives)
}

func (u *upload) store(ctx context.Context, image Local, relatives []Local) (uint64, error) {
	u.manifest, u.positions = &manifest{key: image.key()}, map[bucket.Pack]uint32{}
	defer u.close()
	key, err := u.repository.keyring.Ensure(ctx, image.Owner)
	if err != nil {
		return 0, err
	}
	u.keys[image.Owner] = key
	if err := u.loadOperatorKey(ctx); err != nil {
		return 0, err
	}

	// The lease is bookkeeping, and does not count as uploaded.
	lease, err := garbage.TakeLease(ctx, u.repository.objects, image.key())
	if err != nil {
		return 0, err
	}
	defer lease.Release()
	// Read the manifest first, so that the inventory includes the packs of an existing one.
	existing, version, err := u.readManifest(ctx, image.Ref)
	if err := ignoreMissingOrDamaged(err); err != nil {
		return 0, err
	}
	if u.inventory, err = u.reader.NewInventory(ctx, lease.Condemned); err != nil {
		return 0, err
	}
	if intact, err := u.isIntact(ctx, existing); err != nil {
		return 0, err
	} else if intact {
		return 0, lease.Check(ctx)
	}

	if err := u.uploadChunks(ctx, image, relatives); err != nil {
		return 0, err
	}
	if err := u.uploadManifest(ctx, image, version, lease); err != nil {
		return 0, err
	}
	u.repository.residents.addStored(image, u.manifest)
	return u.objects.Uploaded.Load(), lease.Check(ctx)
}

func (u *upload) isIntact(ctx context.Context, m *manifest) (bool, error) {
	if m == nil {
		return false, nil
	}
	intact, err := u.inventory.Intact(ctx, m.packs)
	return len(intact) == len(m.packs), err
}

func (u *upload) uploadChunks(ctx context.Context, image Local, relatives []Local) error {
	root, err := os.OpenRoot(image.Dir)
	if err != nil {
		return err
	}
	defer root.Close()
	if err := scanDir(root, u.manifest); err != nil {
		return err
	}
	if err := u.openRelatives(ctx, image, relatives); err != nil {
		return err
	}
	if u.background && len(u.relatives) > 0 {
		if err := u.inventory.ExcludeSparse(ctx, u.relatives[0].manifest.packUses(image.Owner)); err != nil {
			return err
		}
	}
	if u.writer, err = u.inventory.NewWriter(ctx, image.Owner, u.run); err != nil {
		return err
	}
	defer u.writer.Close()
	u.window = make([]byte, windowSize)
	for _, file := range u.manifest.GetFiles() {
		if err := u.uploadFile(ctx, root, file); err != nil {
			return err
		}
	}
	// A directory that was being deleted would have been scanned only in part.
	var after manifest
	if err := scanDir(root, &after); err != nil {
		return err
	}
	if !slices.EqualFunc(after.GetFiles(), u.manifest.GetFiles(), func(a, b *storedv1.File) bool {
		return a.GetPath() == b.GetPath() && a.GetSize() == b.GetSize()
	}) {
		return status.Errorf(codes.FailedPrecondition, "the files in %s changed while they were being stored", image.Dir)
	}
	return u.writer.Flush()
}

// uploadManifest replaces the manifest with that version, or creates it if version is empty.
func (u *upload) uploadManifest(ctx context.Context, image Local, version string, lease *garbage.Lease) error {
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
	// Either another Store of the same image was faster, or the reply to our own write was lost.
	// Keep that manifest if it is intact, and otherwise replace it.
	winner, version, err := u.readManifest(ctx, image.Ref)
	if err := ignoreMissingOrDamaged(err); err != nil {
		return err
	}
	if u.inventory, err = u.reader.NewInventory(ctx, lease.Condemned); err != nil {
		return err
	}
	if intact, err := u.isIntact(ctx, winner); intact || err != nil {
		return err
	}
	if _, err = u.objects.Swap(ctx, image.key(), version, object); errors.Is(err, bucket.ErrConflict) {
		return status.Errorf(codes.Unavailable, "another upload is writing %s: try again", image.key())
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

	packs, uses := []bucket.Pack{refs[0].Pack}, []uint32{1}
	listed := map[bucket.Pack]int{refs[0].Pack: 0}
	for _, p := range pieces {
		if _, ok := listed[p.Pack]; !ok {
			listed[p.Pack], packs, uses = len(packs), append(packs, p.Pack), append(uses, 0)
		}
		uses[listed[p.Pack]]++
	}
	u.listSegment(file, &storedv1.Segment{Number: uint32(start / segmentSize), Recipe: refs[0].ID[:], PackUses: uses}, packs)
	return nil
}

// listSegment adds a segment to a file, and its packs to the manifest.
func (u *upload) listSegment(file *storedv1.File, segment *storedv1.Segment, packs []bucket.Pack) {
	for i, p := range packs {
		if _, ok := u.positions[p]; !ok {
			u.positions[p] = uint32(len(u.manifest.packs))
			u.manifest.packs, u.manifest.PackUses = append(u.manifest.packs, p), append(u.manifest.PackUses, 0)
		}
		u.manifest.PackUses[u.positions[p]] += segment.GetPackUses()[i]
		segment.Packs = append(segment.Packs, u.positions[p])
	}
	file.Segments = append(file.Segments, segment)
}
