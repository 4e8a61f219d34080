package secrets

import (
	"context"
	"crypto/cipher"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/record"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
)

// If an organisation has its own key, its values are encrypted before they are written to the vault.

func (s *Store) valueCipher(ctx context.Context, org string) (cipher.AEAD, error) {
	key, err := s.dataKeys.Get(ctx, org)
	if err != nil {
		return nil, err
	}
	return key.Derive("secret value").AEAD()
}

func (s *Store) putValue(ctx context.Context, org, valueID string, value *credentialsv1.SecretValue) error {
	name := vaultName(org, valueID)
	own, err := s.dataKeys.HasOwnKey(ctx, org)
	if err != nil {
		return err
	}
	if own {
		aead, err := s.valueCipher(ctx, org)
		if err != nil {
			return err
		}
		plain, err := record.Marshal(value)
		if err != nil {
			return err
		}
		value = &credentialsv1.SecretValue{Sealed: aead.Seal(nil, nil, plain, []byte(name))}
	}
	return s.vaults.Put(ctx, name, value)
}

// decrypt decrypts the value that was stored under a name. An unencrypted value is returned as it is.
func (s *Store) decrypt(ctx context.Context, org, name string, stored *credentialsv1.SecretValue) (*credentialsv1.SecretValue, error) {
	if stored.GetSealed() == nil {
		return stored, nil
	}
	aead, err := s.valueCipher(ctx, org)
	if err != nil {
		return nil, err
	}
	plain, err := aead.Open(nil, nil, stored.GetSealed(), []byte(name))
	if err != nil {
		return nil, status.Error(codes.DataLoss, "a secret's value is damaged: set it again")
	}
	value := &credentialsv1.SecretValue{}
	return value, record.Unmarshal(plain, value)
}

// EncryptAll encrypts the values that were stored before an organisation had its own key.
func (s *Store) EncryptAll(ctx context.Context, org string) error {
	for after := ""; ; {
		entries, next, err := s.page(ctx, org, after, migrationPage)
		for _, e := range entries {
			if err == nil {
				err = retryOnConflict(func() error { return s.encrypt(ctx, org, e.address) })
			}
		}
		if after = next; err != nil || next == "" {
			return err
		}
	}
}

// encrypt stores the encrypted value under a new name, because a vault may keep old versions of a name.
func (s *Store) encrypt(ctx context.Context, org, address string) error {
	found, err := s.read(ctx, org, address)
	if err != nil || found.stored == "" {
		return err
	}
	return s.withValueLock(ctx, org, found.GetValueId(), func() error {
		stored := &credentialsv1.SecretValue{}
		if err := s.vaults.Get(ctx, vaultName(org, found.GetValueId()), stored); status.Code(err) == codes.NotFound {
			return nil
		} else if err != nil || stored.GetSealed() != nil {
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
		unmarkUnreferenced(txn, id, pending)
		if refresh := value.GetOauth().GetRefreshTime(); refresh != nil {
			s.schedule(txn, refreshJob+address, refresh.AsTime())
		}
		return txn.Commit(ctx)
	})
}

// Evict drops an organisation's values from memory.
func (s *Store) Evict(org string) {
	for _, cached := range s.cache.Keys() {
		if cached.org == org {
			s.cache.Remove(cached)
		}
	}
}
