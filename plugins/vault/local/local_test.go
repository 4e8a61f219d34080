package main

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/testbed"
	"github.com/coppice/coppice/plugins/vault"
	"github.com/coppice/coppice/plugins/vault/vaulttest"
	vaultv1 "github.com/coppice/coppice/proto/coppice/vault/v1"
)

func TestConformance(t *testing.T) {
	vaulttest.Run(t, vaulttest.Plugin{
		Path: testbed.Bin(t, "coppice-vault-local"),
		NewVault: func(t *testing.T) vaulttest.Vault {
			dir := filepath.Join(t.TempDir(), "vault")
			return vaulttest.Vault{
				Settings: map[string]any{"dir": dir},
				SetKeyEnabled: func(name string, enabled bool) {
					if marker := filepath.Join(dir, "keys", name+".disabled"); enabled {
						require.NoError(t, os.Remove(marker))
					} else {
						require.NoError(t, os.WriteFile(marker, nil, 0o600))
					}
				},
				SetReachable: func(reachable bool) {
					if reachable {
						require.NoError(t, os.Rename(dir+".away", dir))
					} else {
						require.NoError(t, os.Rename(dir, dir+".away"))
					}
				},
			}
		},
	})
}

func filled(t *testing.T) (*fileVault, vault.Setup) {
	v, setup := &fileVault{}, vault.Setup{StateDir: t.TempDir(), SettingsJSON: []byte("null")}
	require.NoError(t, v.Configure(t.Context(), setup))
	for _, name := range []string{"one", "two"} {
		_, err := v.PutSecret(t.Context(), &vaultv1.PutSecretRequest{Name: name, Value: []byte("hunter2")})
		require.NoError(t, err)
	}
	return v, setup
}

func TestFilesAreEncryptedAndCannotBeSwapped(t *testing.T) {
	v, _ := filled(t)
	content, err := os.ReadFile(v.path("secrets/one"))
	require.NoError(t, err)
	require.NotContains(t, string(content), "hunter2")

	require.NoError(t, os.WriteFile(v.path("secrets/two"), content, 0o600))
	_, err = v.GetSecret(t.Context(), &vaultv1.GetSecretRequest{Name: "two"})
	require.Equal(t, codes.DataLoss, status.Code(err))
}

func TestAnExposedOrLostMasterKeyStopsTheStart(t *testing.T) {
	v, setup := filled(t)
	require.NoError(t, (&fileVault{}).Configure(t.Context(), setup))
	require.NoError(t, os.Chmod(v.path(masterFile), 0o640))
	require.ErrorContains(t, (&fileVault{}).Configure(t.Context(), setup), "chmod 600")
	require.NoError(t, os.Remove(v.path(masterFile)))
	require.ErrorContains(t, (&fileVault{}).Configure(t.Context(), setup), "restore it")
	require.NoFileExists(t, v.path(masterFile))
}

func TestNewerVaultIsNotReportedAsDamaged(t *testing.T) {
	v, setup := filled(t)
	require.NoError(t, os.WriteFile(v.path(masterFile), []byte("cpvault\x02..."), 0o600))
	require.ErrorContains(t, (&fileVault{}).Configure(t.Context(), setup), "has format 2, and this plugin reads 1")
}
