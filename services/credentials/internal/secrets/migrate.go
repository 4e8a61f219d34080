package secrets

import (
	"context"
	"sync"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/credentials/internal/vaults"
)

const (
	migrationPage      = 1000
	parallelVaultCalls = 8
)

// Migrate copies an organisation's values to the current vault. Values that are set or refreshed in the
// meantime are written there anyway.
func (s *Store) Migrate(ctx context.Context, org string, tally *vaults.Tally) error {
	var mu sync.Mutex
	for after := ""; ; {
		entries, next, err := s.page(ctx, org, after, migrationPage)
		if err != nil {
			return err
		}
		group, ctx := errgroup.WithContext(ctx)
		group.SetLimit(parallelVaultCalls)
		for _, e := range entries {
			group.Go(func() error {
				moved, err := s.migrateValue(ctx, e)
				mu.Lock()
				defer mu.Unlock()
				tally.Add(moved)
				return err
			})
		}
		if err := group.Wait(); err != nil || next == "" {
			return err
		}
		after = next
	}
}

func (s *Store) migrateValue(ctx context.Context, e entry) (moved bool, err error) {
	err = s.withValueLock(ctx, e.org, e.GetValueId(), func() error {
		now, err := s.read(ctx, e.org, e.address)
		if err != nil || now.GetValueId() != e.GetValueId() {
			return err
		}
		// Do not cancel the copy: the vault could still apply it later, and overwrite newer tokens.
		ctx := context.WithoutCancel(ctx)
		moved, err = s.vaults.Copy(ctx, vaultName(e.org, e.GetValueId()))
		if err != nil || moved || e.GetSecret().GetKind() != coppicev1.SecretKind_SECRET_KIND_OAUTH {
			return err
		}
		// If the current vault was in use before, it may hold tokens that have since been refreshed.
		value, inVault, err := s.newest(ctx, e.org, e.GetValueId())
		if err != nil || inVault {
			return err
		}
		moved = true
		return s.putValue(ctx, e.org, e.GetValueId(), value)
	})
	if status.Code(err) == codes.NotFound {
		return false, status.Errorf(codes.FailedPrecondition, "no configured vault has the secret %q of %s: check credentials.previous_vault, or set or remove the secret", e.address, e.org)
	}
	return moved, err
}
