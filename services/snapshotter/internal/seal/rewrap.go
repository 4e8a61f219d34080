package seal

import (
	"bytes"
	"context"
	"errors"

	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	storedv1 "github.com/coppice/coppice/proto/coppice/stored/v1"
	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
)

// RewrapAll wraps every data key with the current vault. The keys themselves stay the same, so no
// image changes.
func (r *Keyring) RewrapAll(ctx context.Context) (total, moved uint32, err error) {
	for object, err := range r.objects.List(ctx, bucket.Keys) {
		if err != nil {
			return 0, 0, err
		}
		changed, err := r.rewrap(ctx, bucket.OwnerIn(object.GetKey()))
		if err != nil {
			return 0, 0, err
		}
		if total++; changed {
			moved++
		}
	}
	return total, moved, nil
}

// Rewrap rewraps one owner's key. It creates a missing key first. Otherwise a concurrent upload
// could still store one that is wrapped the old way.
func (r *Keyring) Rewrap(ctx context.Context, owner bucket.Owner) error {
	_, err := r.Ensure(ctx, owner)
	if err == nil {
		_, err = r.rewrap(ctx, owner)
	}
	return err
}

func (r *Keyring) rewrap(ctx context.Context, owner bucket.Owner) (changed bool, err error) {
	object, version, err := Get(ctx, r.objects, owner.DataKey())
	if err != nil {
		return false, err
	}
	var stored storedv1.DataKey
	if err := Decode(owner.DataKey(), object, &stored); err != nil {
		return false, err
	}
	var response *credentialsv1.RewrapKeyResponse
	if err := callCredentials(ctx, owner, func(ctx context.Context) (err error) {
		response, err = r.credentials.RewrapKey(ctx, &credentialsv1.RewrapKeyRequest{Organisation: owner.Organisation(), WrappedKey: stored.GetWrappedKey()})
		return err
	}); err != nil || bytes.Equal(response.GetWrappedKey(), stored.GetWrappedKey()) {
		return false, err
	}
	stored.WrappedKey = response.GetWrappedKey()
	if object, err = Encode(owner.DataKey(), &stored); err != nil {
		return false, err
	}
	if _, err = r.objects.Swap(ctx, owner.DataKey(), version, object); errors.Is(err, bucket.ErrConflict) {
		return r.rewrap(ctx, owner)
	}
	return true, err
}
