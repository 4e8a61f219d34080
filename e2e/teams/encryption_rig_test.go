package teams

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/vault/api"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/plugins/vault/vaulttest"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	storedv1 "github.com/coppice/coppice/proto/coppice/stored/v1"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	keyUnset       = v1.EncryptionState_ENCRYPTION_STATE_UNSET
	keyActive      = v1.EncryptionState_ENCRYPTION_STATE_ACTIVE
	keyUnreachable = v1.EncryptionState_ENCRYPTION_STATE_UNREACHABLE
	keyRevoking    = v1.EncryptionState_ENCRYPTION_STATE_REVOKING
	keyRevoked     = v1.EncryptionState_ENCRYPTION_STATE_REVOKED
)

// transitPolicy is the one in docs/encryption.md, for every key of a mount.
const transitPolicy = `
path "%[1]s/keys/+"    { capabilities = ["read"] }
path "%[1]s/encrypt/+" { capabilities = ["update"] }
path "%[1]s/decrypt/+" { capabilities = ["update"] }
`

func init() {
	setupHooks = append(setupHooks, func(options *stack.Options) error {
		options.Settings["credentials.key_check_interval"] = "250ms"
		options.Settings["credentials.revocation_time"] = stack.Scaled(time.Minute).String()
		return nil
	})
}

// keyOwner is a team that has an encryption key of its own.
type keyOwner struct {
	*team
	// These fields are for its Vault, where the mount and the policy are named after the team.
	root  *api.Client
	relay *vaulttest.Relay
	token string
}

// newKeyOwner creates a team and a Vault key called `main`. Coppice does not use the key yet.
func newKeyOwner(t *testing.T, server map[string]any) *keyOwner {
	root, err := api.NewClient(&api.Config{Address: server["address"].(string)})
	require.NoError(t, err)
	root.SetToken(server["token"].(string))
	o := &keyOwner{team: newTeam(t), root: root, relay: vaulttest.NewRelay(t, root.Address())}
	o.vault("sys/mounts/"+o.name, map[string]any{"type": "transit"})
	o.vault(o.name+"/keys/main", nil)
	o.enable()
	o.token = o.newToken()
	return o
}

func (o *keyOwner) vault(path string, data map[string]any) *api.Secret {
	o.t.Helper()
	answer, err := o.root.Logical().Write(path, data)
	require.NoError(o.t, err)
	return answer
}

func (o *keyOwner) newToken() string {
	return o.vault("auth/token/create", map[string]any{"policies": []string{o.name}, "period": "1h"}).Auth.ClientToken
}

func (o *keyOwner) enable() {
	o.vault("sys/policies/acl/"+o.name, map[string]any{"policy": fmt.Sprintf(transitPolicy, o.name)})
}

func (o *keyOwner) revoke() {
	deny := fmt.Sprintf(`path "%s/decrypt/main" { capabilities = ["deny"] }`, o.name)
	o.vault("sys/policies/acl/"+o.name, map[string]any{"policy": fmt.Sprintf(transitPolicy, o.name) + deny})
}

// set runs `coppice encryption set`, and returns its output.
func (o *keyOwner) set(credentials string, flags ...string) (string, error) {
	cmd := o.admin.command(append([]string{"encryption", "set"}, flags...)...)
	cmd.Stdin = strings.NewReader(credentials + "\r\n")
	output, err := cmd.CombinedOutput()
	return string(output), err
}

func (o *keyOwner) mustSet(credentials string, flags ...string) {
	o.t.Helper()
	output, err := o.set(credentials, flags...)
	require.NoError(o.t, err, output)
}

func (o *keyOwner) keyFlags(name string) []string {
	return []string{"--vault", o.relay.URL, "--mount", o.name, "--key", name}
}

func (o *keyOwner) status() *v1.Encryption {
	o.t.Helper()
	response, err := o.admin.Encryption.GetEncryption(o.ctx, &v1.GetEncryptionRequest{})
	require.NoError(o.t, err)
	return response.GetEncryption()
}

// await waits until the key has a state, with a reason that matches a pattern.
func (o *keyOwner) await(state v1.EncryptionState, reason string) {
	o.t.Helper()
	require.EventuallyWithT(o.t, func(t *assert.CollectT) {
		response, err := o.admin.Encryption.GetEncryption(o.ctx, &v1.GetEncryptionRequest{})
		require.NoError(t, err)
		require.Equal(t, state.String(), response.GetEncryption().GetState().String(), "%v", response)
		require.Regexp(t, reason, response.GetEncryption().GetStateReason())
	}, stack.Scaled(2*time.Minute), 50*time.Millisecond)
}

func (o *keyOwner) awaitSession(id string, state v1.SessionState) (session *v1.Session) {
	o.t.Helper()
	o.eventually(func(t *assert.CollectT) {
		response, err := o.admin.Sessions.GetSession(o.ctx, &v1.GetSessionRequest{Session: id})
		require.NoError(t, err)
		session = response.GetSession()
		require.Equal(t, state.String(), session.GetState().String(), session.GetStateReason())
	})
	return session
}

// work is a session with a file that was never synced, and a process.
type work struct{ id, process string }

func (o *keyOwner) startWork() work {
	o.t.Helper()
	id := o.developer.coppice("create")
	o.write(id, "at work")
	return work{id, o.developer.coppice("exec", "-d", id, "--", "sleep", "infinity")}
}

func (o *keyOwner) write(id, text string) {
	o.t.Helper()
	o.developer.coppice("exec", id, "--", "sh", "-c", `echo "$0" > note`, text)
}

func (o *keyOwner) read(id string) string {
	o.t.Helper()
	return o.developer.coppice("exec", id, "--", "cat", "note")
}

// requireRestored waits until a session is restored automatically, with its file and its process.
func (o *keyOwner) requireRestored(w work) {
	o.t.Helper()
	require.EqualValues(o.t, 1, o.awaitSession(w.id, v1.SessionState_SESSION_STATE_RUNNING).GetEpoch())
	require.Equal(o.t, "at work", o.read(w.id))
	require.Contains(o.t, o.developer.coppice("ps", w.id), w.process)
}

// requireCleared checks that the node holds no data of the sessions, or of the stored templates.
func (o *keyOwner) requireCleared(sessions ...string) {
	o.t.Helper()
	o.eventually(func(t *assert.CollectT) {
		response, err := o.admin.Encryption.GetEncryption(o.ctx, &v1.GetEncryptionRequest{})
		require.NoError(t, err)
		require.Equal(t, keyRevoked, response.GetEncryption().GetState())
		require.Zero(t, response.GetEncryption().GetUnclearedNodes())
	})
	for _, dir := range o.stored("images", "sessions/*") {
		sessions = append(sessions, filepath.Base(dir))
	}
	for _, id := range sessions {
		sandboxes, err := theStack.SandboxesOf(id)
		require.NoError(o.t, err)
		require.Empty(o.t, sandboxes)
		require.NoDirExists(o.t, theStack.Volume("snapshots", id))
	}
}

// stored finds the organisation's files in one part of the bucket.
func (o *keyOwner) stored(part, pattern string) []string {
	paths, err := filepath.Glob(filepath.Join(theStack.Config.Snapshotter.StateDir, "storage-local", part, "org-"+o.name, pattern))
	require.NoError(o.t, err)
	return paths
}

// requireRewrapped reads both data keys, and returns the root key that wraps them, if any.
func (o *keyOwner) requireRewrapped() string {
	o.t.Helper()
	db, err := database.Open(theStack.Config.Redis)
	require.NoError(o.t, err)
	defer db.Close()
	r := &credentialsv1.EncryptionRecord{}
	_, err = db.Read(o.ctx, database.OrgKey(o.name, "encryption"), "record", r)
	require.NoError(o.t, err)
	require.False(o.t, r.GetRewrapping())
	require.Nil(o.t, r.GetPrevious())

	inRedis, envelope, inBucket := &credentialsv1.DataKeyRecord{}, &storedv1.Envelope{}, &storedv1.DataKey{}
	_, err = db.Read(o.ctx, database.OrgKey(o.name, "credential-key"), "record", inRedis)
	require.NoError(o.t, err)
	object, err := os.ReadFile(o.stored("keys", "")[0])
	require.NoError(o.t, err)
	// docs/storage.md describes the format.
	require.NoError(o.t, proto.Unmarshal(object[len("coppice")+1:len(object)-32], envelope))
	require.NoError(o.t, proto.Unmarshal(envelope.GetClear(), inBucket))
	for _, encoded := range [][]byte{inRedis.GetWrappedKey(), inBucket.GetWrappedKey()} {
		wrapped := &storedv1.WrappedKey{}
		require.NoError(o.t, proto.Unmarshal(encoded, wrapped))
		require.Equal(o.t, r.GetCurrent().GetId(), wrapped.GetRootId())
		require.Equal(o.t, r.GetCurrent() == nil, wrapped.GetVault() == "local")
	}
	return r.GetCurrent().GetId()
}
