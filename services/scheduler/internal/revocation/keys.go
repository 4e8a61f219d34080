// Package revocation handles an organisation that revokes its own encryption key. Its sessions are
// paused, stored while the key is still usable, and then purged from the nodes. If the key comes
// back, so do the sessions.
package revocation

import (
	"cmp"
	"context"
	"sync"

	"github.com/coppice/coppice/internal/ownkey"
	"github.com/coppice/coppice/services/scheduler/internal/background"
	"github.com/coppice/coppice/services/scheduler/internal/perorg"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// Keys reads the state of organisations' own keys, and remembers which are revoked.
type Keys struct {
	Store *store.Store
	Jobs  *background.Jobs

	// revoked holds the organisations whose key was revoked when it was last read.
	revoked sync.Map
}

// Read returns the record of an organisation's own key.
func (k *Keys) Read(ctx context.Context, org string) (ownkey.Record, error) {
	key, err := k.Store.OwnKeys().Read(ctx, org)
	switch {
	case err != nil:
	case key.Revoked():
		k.revoked.Store(org, true)
	default:
		k.revoked.Delete(org)
	}
	return key, err
}

// ReadAll must be called before the first request is served.
func (k *Keys) ReadAll(ctx context.Context) error {
	orgs, err := k.Store.OwnKeys().Organisations(ctx)
	return cmp.Or(err, perorg.Each(orgs, func(org string) error {
		_, err := k.Read(ctx, org)
		return err
	}))
}

// CheckRevoked returns an error if an organisation's key is revoked. It is on the path of every
// command, so it reads the database only if the key was revoked when it was last read.
func (k *Keys) CheckRevoked(org string) error {
	if _, revoked := k.revoked.Load(org); !revoked {
		return nil
	}
	key, err := k.Read(k.Jobs.Context(), org)
	return cmp.Or(err, key.Refusal())
}

// UnlessRevoked makes a background pass skip the organisations whose key is revoked.
func (k *Keys) UnlessRevoked(pass func(context.Context, string) error) func(context.Context, string) error {
	return func(ctx context.Context, org string) error {
		if _, revoked := k.revoked.Load(org); revoked {
			return nil
		}
		return pass(ctx, org)
	}
}
