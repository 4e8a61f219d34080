package secrets

import (
	"context"
	"crypto/cipher"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/record"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
)

// An organisation with its own key has its values encrypted before the vault gets them.

func (s *Store) box(ctx context.Context, org string) (cipher.AEAD, error) {
	key, err := s.ring.Key(ctx, org)
	if err != nil {
		return nil, err
	}
	return key.Box("secret value")
}

func (s *Store) putValue(ctx context.Context, org, valueID string, value *credentialsv1.SecretValue) error {
	name := vaultName(org, valueID)
	own, err := s.ring.UnderOwnKey(ctx, org)
	if err != nil {
		return err
	}
	if own {
		box, err := s.box(ctx, org)
		if err != nil {
			return err
		}
		plain, err := record.Marshal(value)
		if err != nil {
			return err
		}
		value = &credentialsv1.SecretValue{Sealed: box.Seal(nil, nil, plain, []byte(name))}
	}
	return s.vaults.Put(ctx, name, value)
}

func (s *Store) getValue(ctx context.Context, org, valueID string, value *credentialsv1.SecretValue) error {
	name := vaultName(org, valueID)
	if err := s.vaults.Get(ctx, name, value); err != nil || value.GetSealed() == nil {
		return err
	}
	box, err := s.box(ctx, org)
	if err != nil {
		return err
	}
	plain, err := box.Open(nil, nil, value.GetSealed(), []byte(name))
	if err != nil {
		return status.Error(codes.DataLoss, "a secret's value is damaged: set it again")
	}
	return record.Unmarshal(plain, value)
}

// Seal encrypts the values from before an organisation had its own key.
func (s *Store) Seal(ctx context.Context, org string) error {
	for after := ""; ; {
		entries, next, err := s.page(ctx, org, after, migrationPage)
		for _, e := range entries {
			if err == nil {
				err = untilApplied(func() error { return s.seal(ctx, org, e.address) })
			}
		}
		if after = next; err != nil || next == "" {
			return err
		}
	}
}

// seal gives the value a new name, since a vault may keep a name's earlier values.
func (s *Store) seal(ctx context.Context, org, address string) error {
	found, err := s.read(ctx, org, address)
	if err != nil || found.stored == "" {
		return err
	}
	return s.holding(ctx, org, found.GetValueId(), func() error {
		value := &credentialsv1.SecretValue{}
		if err := s.vaults.Get(ctx, vaultName(org, found.GetValueId()), value); status.Code(err) == codes.NotFound {
			return nil
		} else if err != nil || value.GetSealed() != nil {
			return err
		}
		id, err := s.stage(ctx, org, value)
		if err != nil {
			return err
		}
		txn := s.replace(found, &credentialsv1.SecretRecord{Secret: found.GetSecret(), ValueId: id})
		forget(txn, id, pending)
		if refresh := value.GetOauth().GetRefreshTime(); refresh != nil {
			schedule(txn, refreshChore+address, refresh.AsTime())
		}
		return txn.Commit(ctx)
	})
}

// Forget drops an organisation's values from memory.
func (s *Store) Forget(org string) {
	for _, cached := range s.cache.Keys() {
		if cached.org == org {
			s.cache.Remove(cached)
		}
	}
}
