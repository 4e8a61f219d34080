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
	migrationPage = 1000
	movesAtOnce   = 8
)

// Migrate copies an organisation's values to the present vault. Whatever is set
// or refreshed meanwhile goes there anyway.
func (s *Store) Migrate(ctx context.Context, org string, tally *vaults.Tally) error {
	var counting sync.Mutex
	for after := ""; ; {
		entries, next, err := s.page(ctx, org, after, migrationPage)
		if err != nil {
			return err
		}
		movers, ctx := errgroup.WithContext(ctx)
		movers.SetLimit(movesAtOnce)
		for _, e := range entries {
			movers.Go(func() error {
				moved, err := s.move(ctx, e)
				counting.Lock()
				defer counting.Unlock()
				tally.Add(moved)
				return err
			})
		}
		if err := movers.Wait(); err != nil || next == "" {
			return err
		}
		after = next
	}
}

func (s *Store) move(ctx context.Context, e entry) (moved bool, err error) {
	err = s.holding(ctx, e.org, e.GetValueId(), func() error {
		now, err := s.read(ctx, e.org, e.address)
		if err != nil || now.GetValueId() != e.GetValueId() {
			return err
		}
		// A copy that was given up on could still land, over newer tokens.
		ctx := context.WithoutCancel(ctx)
		moved, err = s.vaults.Move(ctx, vaultName(e.org, e.GetValueId()))
		if err != nil || moved || e.GetSecret().GetKind() != coppicev1.SecretKind_SECRET_KIND_OAUTH {
			return err
		}
		// A vault that was used before may still hold tokens that have been refreshed since.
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
