package main

import (
	"crypto/sha256"
	"testing"

	"github.com/stretchr/testify/require"

	vaultv1 "github.com/coppice/coppice/proto/coppice/vault/v1"
)

func TestNewerWrappedKeyIsNotReportedAsDamaged(t *testing.T) {
	content := []byte("\x02anything")
	sum := sha256.Sum256(content)
	_, err := new(awsVault).UnwrapKey(t.Context(), &vaultv1.UnwrapKeyRequest{KeyName: "key", Ciphertext: append(content, sum[:]...)})
	require.ErrorContains(t, err, "has format 2, and this plugin reads 1")
}
