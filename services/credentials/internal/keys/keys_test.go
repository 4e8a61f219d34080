package keys_test

import (
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/pluginhost"
	"github.com/coppice/coppice/internal/testbed"
	"github.com/coppice/coppice/plugins/vault"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	vaultv1 "github.com/coppice/coppice/proto/coppice/vault/v1"
	"github.com/coppice/coppice/services/credentials/internal/keys"
	"github.com/coppice/coppice/services/credentials/internal/ownkeys"
	"github.com/coppice/coppice/services/credentials/internal/vaults"
)

func TestAKeyIsUnwrappedOnlyForItsOwner(t *testing.T) {
	plugin, err := pluginhost.Start(pluginhost.Spec{Contract: vault.Contract, Path: testbed.Bin(t, "coppice-vault-local"), StateDir: t.TempDir()})
	require.NoError(t, err)
	defer plugin.Close()
	db, err := database.Open(config.Redis{URL: testbed.Redis(t)})
	require.NoError(t, err)
	defer db.Close()
	own := ownkeys.New(config.Credentials{}, db, nil, nil, nil)
	server := keys.NewWrapper(&vaults.Pair{Current: vaults.Vault{Name: "local", VaultServiceClient: vaultv1.NewVaultServiceClient(plugin)}}, own)

	owners := []string{"", "operator", "acme"}
	for _, owner := range owners {
		wrapped, err := server.WrapKey(t.Context(), &credentialsv1.WrapKeyRequest{Organisation: owner, Key: []byte("data key")})
		require.NoError(t, err)
		for _, caller := range owners {
			key, err := server.UnwrapKey(t.Context(), &credentialsv1.UnwrapKeyRequest{Organisation: caller, WrappedKey: wrapped.GetWrappedKey()})
			if caller == owner {
				require.NoError(t, err)
				require.Equal(t, "data key", string(key.GetKey()))
			} else {
				require.Equal(t, codes.DataLoss, status.Code(err))
			}
		}
		_, err = keys.NewWrapper(&vaults.Pair{Current: vaults.Vault{Name: "aws"}}, own).UnwrapKey(t.Context(), &credentialsv1.UnwrapKeyRequest{Organisation: owner, WrappedKey: wrapped.GetWrappedKey()})
		require.ErrorContains(t, err, "credentials.vault.name")
	}

	_, err = server.UnwrapKey(t.Context(), &credentialsv1.UnwrapKeyRequest{WrappedKey: []byte("junk")})
	require.Equal(t, codes.DataLoss, status.Code(err))
	_, err = server.WrapKey(t.Context(), &credentialsv1.WrapKeyRequest{Organisation: "../acme", Key: []byte("data key")})
	require.Equal(t, codes.InvalidArgument, status.Code(err))
}
