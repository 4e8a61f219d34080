//go:build long

package fleet

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/hashicorp/vault/api"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/testbed"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// setOwnKey sets a key in a Vault of its own. The result writes under that key's path.
func setOwnKey(u user) (write func(path string, data map[string]any)) {
	server := testbed.Vault(u.t)
	address, token := server["address"].(string), server["token"].(string)
	owner, err := api.NewClient(&api.Config{Address: address})
	require.NoError(u.t, err)
	owner.SetToken(token)
	write = func(path string, data map[string]any) {
		_, err := owner.Logical().Write("transit/keys/main"+path, data)
		require.NoError(u.t, err)
	}
	write("", nil)
	_, err = u.Encryption.SetEncryptionKey(u.ctx, &v1.SetEncryptionKeyRequest{
		Key:         &v1.EncryptionKey{Service: &v1.EncryptionKey_Transit{Transit: &v1.TransitKey{Address: address, Name: "main"}}},
		Credentials: &v1.EncryptionCredentials{Token: token},
	})
	require.NoError(u.t, err)
	return write
}

func TestARevocationReachesEveryNode(t *testing.T) {
	w := newTestFleet(t)
	u := w.user(t)
	w.awaitReady(u)
	transit := setOwnKey(u)
	sessions := map[string]session{}
	for id := range w.nodes {
		w.on(u, id, func() { sessions[id] = u.create() })
	}
	u.coppice("snapshot", "--full", "--wait-stored", sessions["c"].id)
	awaitCleared := func(left int, nodes ...string) {
		eventually(t, func(c *assert.CollectT) {
			response, err := u.Encryption.GetEncryption(u.ctx, &v1.GetEncryptionRequest{})
			require.NoError(c, err)
			require.Equal(c, v1.EncryptionState_ENCRYPTION_STATE_REVOKED, response.GetEncryption().GetState())
			require.EqualValues(c, left, response.GetEncryption().GetUnclearedNodes())
		})
		for _, id := range nodes {
			sandboxes, err := w.nodes[id].SandboxesOf(sessions[id].id)
			require.NoError(t, err)
			require.Empty(t, sandboxes)
			require.NoDirExists(t, w.nodes[id].Volume("snapshots", sessions[id].id))
		}
	}

	cutOff := map[string]bool{}
	for _, s := range sessions {
		s.sh("touch late")
		// Placing one session drains the other nodes, which may have moved the earlier ones.
		cutOff[s.id] = s.await(func(*v1.Session) bool { return true }).GetNode() == "c"
	}
	heal := w.nodes["c"].partition(t)
	transit("/rotate", nil)
	transit("/config", map[string]any{"min_decryption_version": 2})
	awaitCleared(1, "a", "b")
	require.DirExists(t, w.nodes["c"].Volume("snapshots", sessions["c"].id))
	heal()
	awaitCleared(0, "c")

	transit("/config", map[string]any{"min_decryption_version": 1})
	for _, s := range sessions {
		s.await(func(s *v1.Session) bool { return s.GetState() == v1.SessionState_SESSION_STATE_RUNNING })
		if cutOff[s.id] {
			assert.Contains(t, u.refused("exec", s.id, "--", "true"), "work was lost")
		} else {
			s.sh("test -e late")
		}
		s.requireIntact()
	}
}

func TestABackupFromBeforeARotationOpensTheBucket(t *testing.T) {
	const value = "under-the-own-key"
	bucket, file := newBucket(t), filepath.Join(t.TempDir(), "backup")
	settings := func() map[string]any {
		return map[string]any{"snapshotter.storage": bucket, "gateway.allow_networks": []string{"127.0.0.1/32"}}
	}
	old, empty := machine(t, settings()), machine(t, settings())
	u := up(t, old)
	u.setSecret("TOKEN", value)
	transit := setOwnKey(u)
	passphrase := filepath.Join(t.TempDir(), "passphrase")
	require.NoError(t, os.WriteFile(passphrase, []byte("a passphrase for one test\n"), 0o600))
	u.coppice("backup", "create", file, "--passphrase-file", passphrase)
	s := u.create("--secret", "TOKEN")
	require.NoError(t, s.suspend())
	transit("/rotate", nil)
	u.coppice("encryption", "rotate")
	require.NoError(t, old.Signal(u.ctx, "supervisor", syscall.SIGKILL))

	require.NoError(t, empty.UpBy("backup", "restore", file, "--passphrase-file", passphrase))
	s.user = newUser(t, empty, empty.Client)
	s.requireIntact()
	s.requireSends(value)
	require.Contains(t, s.coppice("encryption", "rotate"), "active")
}
