package server_test

import (
	"crypto/tls"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/testbed"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func (s *service) authority() string {
	answer, err := s.GetAuthority(s.ctx, &credentialsv1.GetAuthorityRequest{WithKey: true})
	assert.NoError(s, err)
	_, err = tls.X509KeyPair(answer.GetCertificatePem(), answer.GetKeyPem())
	assert.NoError(s, err)
	return string(answer.GetCertificatePem())
}

func TestAllServicesAgreeOnOneAuthority(t *testing.T) {
	d := newDeployment(t)
	services, answers := []*service{d.start(), d.start()}, make([]string, 8)
	var group sync.WaitGroup
	for i := range answers {
		group.Go(func() { answers[i] = services[i%2].authority() })
	}
	group.Wait()
	for _, answer := range answers {
		require.Equal(t, answers[0], answer)
	}
	d.requireNotInRedis("CERTIFICATE", "PRIVATE KEY")

	path := filepath.Join(t.TempDir(), "ca.pem")
	require.NoError(t, os.WriteFile(path, []byte(answers[0]), 0o600))
	testbed.Run(t, "openssl", "verify", "-x509_strict", "-check_ss_sig", "-attime", fmt.Sprint(time.Now().AddDate(20, 0, 0).Unix()), "-CAfile", path, path)

	require.NoError(t, d.db.Redis.FlushAll(d.ctx).Err())
	require.Equal(t, answers[0], services[0].authority())
	d.vault.down.Store(true)
	public, err := services[1].GetAuthority(d.ctx, &credentialsv1.GetAuthorityRequest{})
	require.NoError(t, err)
	require.Equal(t, answers[0], string(public.GetCertificatePem()))
	require.Empty(t, public.GetKeyPem())
}

func TestMigratingBetweenTwoVaultsOfOnePlugin(t *testing.T) {
	d := newDeployment(t)
	s := d.start()
	authority := s.authority()
	for _, name := range []string{"KEPT", "ROTATED", "REVOKED"} {
		s.set(newSecret(name, nil), "old value")
	}
	noteKey := s.noteKey()
	wrapped, err := s.WrapKey(d.ctx, &credentialsv1.WrapKeyRequest{Key: []byte("data key")})
	require.NoError(t, err)
	s.stop()

	old := d.vault
	d.vault = newVault(t)
	s = d.start()
	_, err = s.MigrateVault(d.ctx, &coppicev1.MigrateVaultRequest{})
	require.ErrorContains(t, err, "credentials.previous_vault")
	s.stop()

	s = d.start(old)
	s.set(newSecret("ROTATED", nil), "new value")
	s.remove("REVOKED", nil)
	want := []string{"KEPT=old value", "ROTATED=new value"}
	require.Equal(t, want, s.watch(subject, "KEPT", "ROTATED", "REVOKED").next())
	for _, moved := range []uint32{1, 0} {
		result, err := s.MigrateVault(d.ctx, &coppicev1.MigrateVaultRequest{})
		require.NoError(t, err)
		require.Equal(t, []uint32{4, 3 * moved, 1, moved},
			[]uint32{result.GetSecrets().GetTotal(), result.GetSecrets().GetMoved(), result.GetKeys().GetTotal(), result.GetKeys().GetMoved()})
	}
	rewrapped, err := s.RewrapKey(d.ctx, &credentialsv1.RewrapKeyRequest{WrappedKey: wrapped.GetWrappedKey()})
	require.NoError(t, err)
	d.awaitValueCount(old, 1)
	s.stop()

	s = d.start()
	require.Equal(t, want, s.watch(subject, "KEPT", "ROTATED", "REVOKED").next())
	require.Equal(t, authority, s.authority())
	require.Equal(t, noteKey, s.noteKey())
	key, err := s.UnwrapKey(d.ctx, &credentialsv1.UnwrapKeyRequest{WrappedKey: rewrapped.GetWrappedKey()})
	require.NoError(t, err)
	require.Equal(t, "data key", string(key.GetKey()))
}
