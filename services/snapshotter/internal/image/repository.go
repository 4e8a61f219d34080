// Package image stores directories of large files as manifests of chunks, and
// fetches them again. It works a segment at a time, so that its memory does not
// grow with the files.
package image

import (
	"context"
	"errors"
	"strings"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
	"github.com/coppice/coppice/services/snapshotter/internal/pack"
	"github.com/coppice/coppice/services/snapshotter/internal/seal"
)

// cachedRecipes is 16 GiB of files, in about 10 MiB of memory.
const cachedRecipes = 256

// Ref names a stored image.
type Ref struct {
	Owner bucket.Owner
	Name  string
}

func (r Ref) key() string { return r.Owner.Manifest(r.Name) }

// Local is an image's directory on this host.
type Local struct {
	Ref
	Dir string
}

// Repository is the images in a bucket.
type Repository struct {
	objects *bucket.Bucket
	keyring *seal.Keyring
	shelf   *pack.Shelf
	recipes *lru.Cache[seal.ID, []byte]
}

// NewRepository returns the repository in a bucket.
func NewRepository(objects *bucket.Bucket, keyring *seal.Keyring) (*Repository, error) {
	shelf, err := pack.NewShelf()
	if err != nil {
		return nil, err
	}
	recipes, err := lru.New[seal.ID, []byte](cachedRecipes)
	return &Repository{objects: objects, keyring: keyring, shelf: shelf, recipes: recipes}, err
}

// Has reports whether an image is stored.
func (r *Repository) Has(ctx context.Context, ref Ref) (bool, error) {
	_, err := r.objects.Version(ctx, ref.key())
	if errors.Is(err, bucket.ErrAbsent) {
		return false, nil
	}
	return err == nil, err
}

// Delete removes the image of that name, and those whose names begin with its
// words, and reports whether there were any. Their packs are left to the collector.
func (r *Repository) Delete(ctx context.Context, ref Ref) (bool, error) {
	var keys []string
	name := ref.Owner.Images() + ref.Name
	for object, err := range r.objects.List(ctx, name) {
		if err != nil {
			return false, err
		}
		if key := object.GetKey(); key == ref.key() || strings.HasPrefix(key, name+"/") {
			keys = append(keys, key)
		}
	}
	return len(keys) > 0, r.objects.Delete(ctx, keys...)
}

// transfer is what one Store or Fetch works with.
type transfer struct {
	repository *Repository
	objects    *bucket.Bucket
	keys       seal.Keys
	reader     *pack.Reader
	relatives  []*relative
}

func (r *Repository) newTransfer() *transfer {
	t := &transfer{repository: r, objects: r.objects.Metered(), keys: seal.Keys{}}
	t.reader = r.shelf.NewReader(t.objects, t.keys)
	return t
}

// loadKey adds an owner's key to those that the transfer may use.
func (t *transfer) loadKey(ctx context.Context, owner bucket.Owner) error {
	if t.keys[owner] != nil {
		return nil
	}
	key, err := t.repository.keyring.Load(ctx, owner)
	if err == nil {
		t.keys[owner] = key
	}
	return err
}

// offerTemplates lets the transfer use the operator's chunks, if there are any.
func (t *transfer) offerTemplates(ctx context.Context) error {
	return unlessLost(t.loadKey(ctx, bucket.Operator))
}

func (t *transfer) close() {
	for _, relative := range t.relatives {
		relative.close()
	}
}

// unlessLost is for objects that a transfer can do without.
func unlessLost(err error) error {
	if seal.IsDamaged(err) || errors.Is(err, bucket.ErrAbsent) {
		return nil
	}
	return err
}
