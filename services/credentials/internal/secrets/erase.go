package secrets

import (
	"context"
	"path"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/coppice/coppice/internal/database"
)

// Erase deletes all of a deleted organisation's values from the vault. The scheduler
// removes their records afterwards.
func (s *Store) Erase(ctx context.Context, org string) error {
	ids, err := s.valueIDs(ctx, org)
	if err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallelVaultCalls)
	for _, id := range ids {
		group.Go(func() error {
			return s.withValueLock(ctx, org, id, func() error { return s.vaults.Delete(ctx, vaultName(org, id)) })
		})
	}
	return group.Wait()
}

// valueIDs asks both Redis and the vault: a vault's list may lag, and a vault may hold
// values that a restored database does not know.
func (s *Store) valueIDs(ctx context.Context, org string) ([]string, error) {
	ids, err := database.Get(ctx, func() ([]string, error) { return s.db.Redis.HKeys(ctx, database.OrgKey(org, unreferencedKey)).Result() })
	for after, more := "", true; more && err == nil; more = after != "" {
		var entries []entry
		entries, after, err = s.page(ctx, org, after, migrationPage)
		for _, e := range entries {
			ids = append(ids, e.GetValueId())
		}
	}
	if err != nil {
		return nil, err
	}
	names, err := s.vaults.List(ctx, vaultName(org, ""))
	for _, name := range names {
		ids = append(ids, path.Base(name))
	}
	slices.Sort(ids)
	return slices.Compact(ids), err
}
