package seal

import (
	"context"
	"crypto/rand"
	"errors"

	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/retry"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	storedv1 "github.com/coppice/coppice/proto/coppice/stored/v1"
	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
)

// Keyring loads data keys, which the bucket holds wrapped. It caches none, so a revocation stops
// the very next call.
type Keyring struct {
	objects     *bucket.Bucket
	credentials credentialsv1.KeyServiceClient
}

// NewKeyring returns the keyring of a bucket.
func NewKeyring(objects *bucket.Bucket, credentials credentialsv1.KeyServiceClient) *Keyring {
	return &Keyring{objects: objects, credentials: credentials}
}

// Load returns the key of an owner who has stored something.
func (r *Keyring) Load(ctx context.Context, owner bucket.Owner) (*Key, error) {
	key, err := r.load(ctx, owner)
	if errors.Is(err, bucket.ErrAbsent) {
		return nil, Damaged(owner.DataKey(), "is missing")
	}
	return key, err
}

// Ensure returns an owner's key, and makes it on first use. The first writer wins.
func (r *Keyring) Ensure(ctx context.Context, owner bucket.Owner) (*Key, error) {
	key, err := r.load(ctx, owner)
	if !errors.Is(err, bucket.ErrAbsent) {
		return key, err
	}
	for _, err := range r.objects.List(ctx, owner.Images()) {
		if err != nil {
			return nil, err
		}
		// Either another writer was faster, or the key is lost. A new key would then occupy the
		// place to which its backup must be restored.
		return r.Load(ctx, owner)
	}
	if err := r.create(ctx, owner); err != nil && !errors.Is(err, bucket.ErrConflict) {
		return nil, err
	}
	return r.Load(ctx, owner)
}

func (r *Keyring) create(ctx context.Context, owner bucket.Owner) error {
	request := &credentialsv1.WrapKeyRequest{Organisation: owner.Organisation(), Key: make([]byte, KeySize)}
	rand.Read(request.Key)
	var response *credentialsv1.WrapKeyResponse
	if err := callCredentials(ctx, owner, func(ctx context.Context) (err error) {
		response, err = r.credentials.WrapKey(ctx, request)
		return err
	}); err != nil {
		return err
	}
	object, err := Encode(owner.DataKey(), &storedv1.DataKey{WrappedKey: response.GetWrappedKey()})
	if err != nil {
		return err
	}
	_, err = r.objects.Swap(ctx, owner.DataKey(), "", object)
	return err
}

func (r *Keyring) load(ctx context.Context, owner bucket.Owner) (*Key, error) {
	object, _, err := Get(ctx, r.objects, owner.DataKey())
	if err != nil {
		return nil, err
	}
	var stored storedv1.DataKey
	if err := Decode(owner.DataKey(), object, &stored); err != nil {
		return nil, err
	}
	var response *credentialsv1.UnwrapKeyResponse
	if err := callCredentials(ctx, owner, func(ctx context.Context) (err error) {
		response, err = r.credentials.UnwrapKey(ctx, &credentialsv1.UnwrapKeyRequest{Organisation: owner.Organisation(), WrappedKey: stored.GetWrappedKey()})
		return err
	}); err != nil {
		return nil, err
	}
	if len(response.GetKey()) != KeySize {
		return nil, Damaged(owner.DataKey(), "holds no data key")
	}
	return NewKey([KeySize]byte(response.GetKey())), nil
}

func callCredentials(ctx context.Context, owner bucket.Owner, call func(context.Context) error) error {
	err := retry.Transient(ctx, call)
	if answer, ok := status.FromError(err); ok && err != nil {
		return status.Errorf(answer.Code(), "get the data key of %s from the credentials service: %s", owner, answer.Message())
	}
	return err
}

// Keys holds the keys that one transfer may use: its owner's and the operator's.
type Keys map[bucket.Owner]*Key
