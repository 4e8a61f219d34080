package server_test

import (
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/vault/api"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/testbed"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	vaultv1 "github.com/coppice/coppice/proto/coppice/vault/v1"
)

// vaultValues returns all that a vault has under a prefix.
func (d *deployment) vaultValues(prefix string) (values []string) {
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

func (s *service) awaitOwnKey(want coppicev1.EncryptionState) (state *credentialsv1.OwnKeyState) {
	require.Eventually(s, func() bool {
		response, _ := s.GetOwnKey(s.ctx, &credentialsv1.GetOwnKeyRequest{Organisation: org})
		state = response.GetState()
		return state.GetEncryption().GetState() == want
	}, timeout, 20*time.Millisecond)
	return state
}

func TestAnOwnKeyCoversSecretsAndNotes(t *testing.T) {
	d, provider, client := withProvider(t)
	d.settings.Gateway.AllowNetworks, d.settings.Credentials.KeyCheckInterval = []string{"127.0.0.1/32"}, 100*time.Millisecond
	server := testbed.Vault(t)
	address, token := server["address"].(string), server["token"].(string)
	owner, err := api.NewClient(&api.Config{Address: address})
	require.NoError(t, err)
	owner.SetToken(token)
	transit := func(path string, data map[string]any) {
		_, err := owner.Logical().Write("transit/keys/main"+path, data)
		require.NoError(t, err)
	}
	transit("", nil)

	s := d.start()
	s.set(newSecret("EARLIER", nil), "plain before")
	_, err = s.FinishSignIn(d.ctx, s.signIn(provider, client))
	require.NoError(t, err)
	noteKey := s.noteKey()
	for range 2 {
		_, err = s.SetEncryptionKey(d.ctx, &coppicev1.SetEncryptionKeyRequest{
			Key:         &coppicev1.EncryptionKey{Service: &coppicev1.EncryptionKey_Transit{Transit: &coppicev1.TransitKey{Address: address, Name: "main"}}},
			Credentials: &coppicev1.EncryptionCredentials{Token: token},
		})
		require.NoError(t, err)
	}
	require.Len(t, d.vaultValues("own-keys/"), 1, "the credentials that were replaced are deleted")
	state := s.awaitOwnKey(coppicev1.EncryptionState_ENCRYPTION_STATE_ACTIVE)
	require.True(t, state.GetEncryption().GetRewrapping())
	r := &credentialsv1.EncryptionRecord{}
	_, err = d.db.Read(d.ctx, database.OrgKey(org, "encryption"), "record", r)
	require.NoError(t, err)
	_, err = s.FinishRewrap(d.ctx, &credentialsv1.FinishRewrapRequest{Organisation: org, ChangeTime: state.GetEncryption().GetChangeTime()})
	require.NoError(t, err)
	s.set(newSecret("LATER", nil), "plain after")
	s.watch(subject, "TOKEN").awaitToken(provider.Issued() + 1)
	d.awaitValueCount(d.vault, 3)
	assert.NotRegexp(t, "plain|-token-", d.vaultValues("secrets/"))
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
	state = s.awaitOwnKey(coppicev1.EncryptionState_ENCRYPTION_STATE_REVOKING)
	require.Contains(t, state.GetRefusal(), "encryption key is revoked")
	require.NoError(t, unwrap(org), "the kernel has kept the root key")

	forget := func(planned *timestamppb.Timestamp) {
		_, err := s.ForgetRootKey(d.ctx, &credentialsv1.ForgetRootKeyRequest{Organisation: org, ForgetTime: planned})
		require.NoError(t, err)
	}
	forget(timestamppb.Now())
	require.NoError(t, unwrap(org), "a request for another revocation is ignored")
	forget(state.GetEncryption().GetForgetTime())
	requireCode(t, codes.FailedPrecondition, unwrap(org))
	_, err = s.GetNoteKey(d.ctx, noteKeyRequest)
	requireCode(t, codes.FailedPrecondition, err)
	_, err = s.watch(subject, "EARLIER").Recv()
	requireCode(t, codes.FailedPrecondition, err)
	require.Eventually(t, func() bool {
		_, err := unix.KeyctlSearch(unix.KEY_SPEC_USER_KEYRING, "user", "coppice-root-key:"+r.GetCurrent().GetId(), 0)
		return err != nil
	}, timeout, 20*time.Millisecond)

	t.Log("the deployment changes its vault meanwhile")
	s.stop()
	old := d.vault
	d.vault = newVault(t)
	s = d.start(old)
	_, err = s.MigrateVault(d.ctx, &coppicev1.MigrateVaultRequest{})
	require.NoError(t, err)
	s.stop()
	s = d.start()

	t.Log("the revocation does not end while a scheduler is clearing the nodes")
	cleanup, err := s.LockForCleanup(d.ctx)
	require.NoError(t, err)
	require.NoError(t, cleanup.Send(&credentialsv1.LockForCleanupRequest{Step: &credentialsv1.LockForCleanupRequest_Organisation{Organisation: org}}))
	locked, err := cleanup.Recv()
	require.NoError(t, err)
	require.True(t, locked.GetState().GetForgotten())
	transit("/config", map[string]any{"min_decryption_version": 1})
	require.Never(t, func() bool { return unwrap(org) == nil }, 5*d.settings.Credentials.KeyCheckInterval, 20*time.Millisecond)
	require.NoError(t, cleanup.CloseSend())
	s.awaitOwnKey(coppicev1.EncryptionState_ENCRYPTION_STATE_ACTIVE)
	var states []string
	for _, record := range s.drainOutbox() {
		if _, state, ok := strings.Cut(record.GetTarget(), "state="); ok && state != "unreachable" {
			states = append(states, state)
		}
	}
	require.Equal(t, []string{"revoked", "active"}, states[len(states)-2:])
	require.NoError(t, unwrap(org))
	require.Equal(t, want, s.watch(subject, "EARLIER", "LATER").next())
	require.Equal(t, noteKey, s.noteKey())

	_, err = s.EraseOrganisation(d.ctx, &credentialsv1.EraseOrganisationRequest{Organisation: org})
	require.NoError(t, err)
	require.Empty(t, d.vaultValues("own-keys/"))
	requireCode(t, codes.FailedPrecondition, unwrap(org))
}
