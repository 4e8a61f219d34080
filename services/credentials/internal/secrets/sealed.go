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

// unseal decrypts a value that was kept under a name, unless it is not encrypted.
func (s *Store) unseal(ctx context.Context, org, name string, kept *credentialsv1.SecretValue) (*credentialsv1.SecretValue, error) {
	if kept.GetSealed() == nil {
		return kept, nil
	}
	box, err := s.box(ctx, org)
	if err != nil {
		return nil, err
	}
	plain, err := box.Open(nil, nil, kept.GetSealed(), []byte(name))
	if err != nil {
		return nil, status.Error(codes.DataLoss, "a secret's value is damaged: set it again")
	}
	value := &credentialsv1.SecretValue{}
	return value, record.Unmarshal(plain, value)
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
		kept := &credentialsv1.SecretValue{}
		if err := s.vaults.Get(ctx, vaultName(org, found.GetValueId()), kept); status.Code(err) == codes.NotFound {
			return nil
		} else if err != nil || kept.GetSealed() != nil {
			return err
		}
		value, _, err := s.newest(ctx, org, found.GetValueId())
		if err != nil {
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
