package server_test

import (
	"testing"
	"time"

	"github.com/hashicorp/vault/api"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/ownkey"
	"github.com/coppice/coppice/internal/testbed"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	vaultv1 "github.com/coppice/coppice/proto/coppice/vault/v1"
)

// holds returns all that a vault has under a prefix.
func (d *deployment) holds(prefix string) (values []string) {
	list, err := d.vault.ListSecrets(d.ctx, &vaultv1.ListSecretsRequest{Prefix: prefix})
	require.NoError(d, err)
	for _, name := range list.GetNames() {
		// It may have been deleted since.
		if kept, err := d.vault.GetSecret(d.ctx, &vaultv1.GetSecretRequest{Name: name}); err == nil {
			values = append(values, string(kept.GetValue()))
		}
	}
	return values
}

func TestAnOwnKeyCoversSecretsAndNotes(t *testing.T) {
	d, provider, client := withProvider(t)
	d.settings.Gateway.AllowNetworks, d.settings.Credentials.KeyCheckInterval = []string{"127.0.0.1/32"}, 100*time.Millisecond
	server, book := testbed.Vault(t), ownkey.Book{DB: d.db}
	address, token := server["address"].(string), server["token"].(string)
	owner, err := api.NewClient(&api.Config{Address: address})
	require.NoError(t, err)
	owner.SetToken(token)
	transit := func(path string, data map[string]any) {
		_, err := owner.Logical().Write("transit/keys/main"+path, data)
		require.NoError(t, err)
	}
	await := func(ready func(ownkey.Record) bool) (r ownkey.Record) {
		require.Eventually(t, func() bool {
			r, _ = book.Read(d.ctx, org)
			return ready(r)
		}, patience, 20*time.Millisecond)
		return r
	}
	transit("", nil)

	s := d.start()
	s.set(described("EARLIER", nil), "plain before")
	_, err = s.FinishSignIn(d.ctx, s.visit(provider, client))
	require.NoError(t, err)
	_, err = s.PutNote(d.ctx, &credentialsv1.PutNoteRequest{Subject: subject, Key: "k", Value: []byte("note")})
	require.NoError(t, err)
	for range 2 {
		_, err = s.SetEncryptionKey(d.ctx, &coppicev1.SetEncryptionKeyRequest{
			Key:         &coppicev1.EncryptionKey{Service: &coppicev1.EncryptionKey_Transit{Transit: &coppicev1.TransitKey{Address: address, Name: "main"}}},
			Credentials: &coppicev1.EncryptionCredentials{Token: token},
		})
		require.NoError(t, err)
	}
	require.Len(t, d.holds("own-keys/"), 1, "the credentials that were replaced are deleted")
	r := await(ownkey.Record.GetRewrapping)
	_, err = s.FinishRewrap(d.ctx, &credentialsv1.FinishRewrapRequest{Organisation: org, ChangeTime: r.GetChangeTime()})
	require.NoError(t, err)
	s.set(described("LATER", nil), "plain after")
	s.watch(subject, "TOKEN").awaitToken(provider.Issued() + 1)
	d.eventuallyHolds(d.vault, 3)
	assert.NotRegexp(t, "plain|-token-", d.holds("secrets/"))
	d.requireNotInRedis(address, token)
	wrapped, err := s.WrapKey(d.ctx, &credentialsv1.WrapKeyRequest{Organisation: org, Key: []byte("data key")})
	require.NoError(t, err)
	unwrap := func(org string) error {
		_, err := s.UnwrapKey(d.ctx, &credentialsv1.UnwrapKeyRequest{Organisation: org, WrappedKey: wrapped.GetWrappedKey()})
		return err
	}
	require.Error(t, unwrap("rival"))
	want := []string{"EARLIER=plain before", "LATER=plain after"}
	require.Equal(t, want, s.watch(subject, "EARLIER", "LATER").next())

	t.Log("the key is revoked while the service is down")
	s.stop()
	transit("/rotate", nil)
	transit("/config", map[string]any{"min_decryption_version": 2})
	s = d.start()
	await(ownkey.Record.Revoked)
	require.NoError(t, unwrap(org), "the kernel has kept the root key")

	require.NoError(t, book.Update(d.ctx, org, func(r ownkey.Record, _ *database.Txn) error {
		r.Revocation.ForgetTime = timestamppb.Now()
		return nil
	}))
	requireCode(t, codes.FailedPrecondition, unwrap(org))
	_, err = s.GetNote(d.ctx, &credentialsv1.GetNoteRequest{Subject: subject, Key: "k"})
	requireCode(t, codes.FailedPrecondition, err)
	_, err = s.watch(subject, "EARLIER").Recv()
	requireCode(t, codes.FailedPrecondition, err)
	require.Eventually(t, func() bool {
		_, err := unix.KeyctlSearch(unix.KEY_SPEC_USER_KEYRING, "user", "coppice-root-key:"+r.GetPresent().GetId(), 0)
		return err != nil
	}, patience, 20*time.Millisecond)

	t.Log("the deployment changes its vault meanwhile")
	s.stop()
	old := d.vault
	d.vault = newVault(t)
	s = d.start(old)
	_, err = s.MigrateVault(d.ctx, &coppicev1.MigrateVaultRequest{})
	require.NoError(t, err)
	s.stop()
	s = d.start()
	transit("/config", map[string]any{"min_decryption_version": 1})
	await(func(r ownkey.Record) bool { return r.State() == coppicev1.EncryptionState_ENCRYPTION_STATE_ACTIVE })
	require.NoError(t, unwrap(org))
	require.Equal(t, want, s.watch(subject, "EARLIER", "LATER").next())
	require.Equal(t, "note", s.note("k"))

	_, err = s.DropOwnKey(d.ctx, &credentialsv1.DropOwnKeyRequest{Organisation: org})
	require.NoError(t, err)
	require.Empty(t, d.holds("own-keys/"))
}
