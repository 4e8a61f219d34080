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
	objects   *bucket.Bucket
	keyring   *seal.Keyring
	shared    *pack.Shared
	recipes   *lru.Cache[seal.ID, []byte]
	residents *residents
}

// NewRepository returns the repository in a bucket.
func NewRepository(objects *bucket.Bucket, keyring *seal.Keyring) (*Repository, error) {
	shared, err := pack.NewShared()
	if err != nil {
		return nil, err
	}
	residents, err := newResidents()
	if err != nil {
		return nil, err
	}
	recipes, err := lru.New[seal.ID, []byte](cachedRecipes)
	return &Repository{objects: objects, keyring: keyring, shared: shared, recipes: recipes, residents: residents}, err
}

// Has reports whether an image is stored.
func (r *Repository) Has(ctx context.Context, ref Ref) (bool, error) {
	_, err := r.objects.Version(ctx, ref.key())
	if errors.Is(err, bucket.ErrAbsent) {
		return false, nil
	}
	return err == nil, err
}

// Delete removes the named image and all images under that name, as in NAME/..., and reports
// whether there were any. The garbage collector removes their packs later.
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

// transfer is the state that a Store and a Fetch have in common.
type transfer struct {
	repository *Repository
	objects    *bucket.Bucket
	keys       seal.Keys
	reader     *pack.Reader
	relatives  []*relative
}

func (r *Repository) newTransfer() *transfer {
	t := &transfer{repository: r, objects: r.objects.Metered(), keys: seal.Keys{}}
	t.reader = r.shared.NewReader(t.objects, t.keys)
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

// loadOperatorKey lets the transfer reuse the chunks of the operator's templates, if there are
// any.
func (t *transfer) loadOperatorKey(ctx context.Context) error {
	return ignoreMissingOrDamaged(t.loadKey(ctx, bucket.Operator))
}

func (t *transfer) close() {
	for _, relative := range t.relatives {
		relative.close()
	}
}

// ignoreMissingOrDamaged filters the error from reading an object that a transfer can do without.
func ignoreMissingOrDamaged(err error) error {
	if seal.IsDamaged(err) || errors.Is(err, bucket.ErrAbsent) {
		return nil
	}
	return err
}
