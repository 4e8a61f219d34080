package teams

import (
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/kms"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/coppice/coppice/internal/testbed"
	"github.com/coppice/coppice/plugins/vault/vaulttest"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

func TestAnOwnKeyInVault(t *testing.T) {
	t.Parallel()
	server := testbed.Vault(t)
	t.Run("before it is sealed", func(t *testing.T) {
		for name, test := range map[string]func(*keyOwner){
			"a revocation loses nothing": revokeAndEnable, "a key change only rewraps": changeKeys, "an outage is not a revocation": surviveOutages, "a bad key is refused": refuseBadKeys,
		} {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				test(newKeyOwner(t, server))
			})
		}
	})
	o := newKeyOwner(t, server)
	o.mustSet(o.token, o.keyFlags("main")...)
	require.NoError(t, o.root.Sys().Seal())
	o.await(keyUnreachable, "sealed")
}

func revokeAndEnable(o *keyOwner) {
	t, bystander := o.t, newTeam(o.t)
	other := bystander.developer.coppice("create")
	paused := o.developer.coppice("create")
	o.write(paused, "at rest")
	snapshot := o.developer.coppice("snapshot", paused)
	_, err := o.developer.Templates.CreateTemplate(o.ctx, &v1.CreateTemplateRequest{Spec: &v1.TemplateSpec{Name: "kept", Cold: true}, Session: paused, Snapshot: snapshot})
	require.NoError(t, err)
	o.developer.coppice("pause", paused)
	o.mustSet(o.token, append(o.keyFlags("main"), "--reason", "the contract")...)
	w := o.startWork()
	o.write(w.id, "earlier")
	local := o.developer.coppice("snapshot", w.id)
	o.write(w.id, "at work")
	before, _ := theStack.SandboxesOf(w.id)
	require.NotEmpty(t, before)

	o.revoke()
	o.await(keyRevoked, "denies")
	o.requireCleared(w.id, paused)
	require.Len(t, o.stored("images", "sessions/*"), 3, "two sessions and a template")
	require.Contains(t, o.awaitSession(w.id, v1.SessionState_SESSION_STATE_SUSPENDED).GetStateReason(), "key was revoked")
	for _, args := range [][]string{
		{"create"}, {"create", "--template", "kept"}, {"restore", w.id}, {"exec", w.id, "--", "true"}, {"fork", w.id}, {"rollback", w.id, local},
		{"diff", w.id, local}, {"cp", w.id + ":/home/user/note", t.TempDir()}, {"encryption", "rotate"}, {"encryption", "unset"},
	} {
		assert.Contains(t, o.admin.fails(args...), "encryption key is revoked", args)
	}
	_, err = o.admin.Secrets.SetSecret(o.ctx, &v1.SetSecretRequest{Secret: &v1.Secret{Name: "TOKEN", Unbound: true}, Value: []byte("a long enough value")})
	requireRefusal(t, err, codes.FailedPrecondition, "key is revoked")
	bystander.developer.coppice("suspend", other)
	bystander.developer.coppice("exec", other, "--", "true")

	t.Log("the credentials are replaced while the key is revoked")
	o.mustSet(o.newToken())
	require.NoError(t, o.root.Auth().Token().RevokeTree(o.token))
	require.Equal(t, keyRevoked, o.status().GetState())
	o.enable()
	o.await(keyActive, "^$")
	o.requireRestored(w)
	o.awaitSession(paused, v1.SessionState_SESSION_STATE_PAUSED)
	require.Equal(t, "at rest", o.read(paused))
	o.developer.coppice("rollback", w.id, local)
	require.Equal(t, "earlier", o.read(w.id))
	require.Equal(t, "at rest", o.read(o.developer.coppice("create", "--template", "kept")))

	o.eventually(func(t *assert.CollectT) {
		log, err := o.admin.Audit.ListAuditRecords(o.ctx, &v1.ListAuditRecordsRequest{Action: v1.AuditAction_AUDIT_ACTION_ENCRYPTION})
		require.NoError(t, err)
		var lines []string
		for _, r := range log.GetRecords() {
			lines = append(lines, fmt.Sprint(r.GetApiMethod(), " ", r.GetCaller().GetRole(), " ", r.GetTarget(), " ", r.GetReason()))
		}
		assert.Regexp(t, `(?s)SetEncryptionKey ROLE_ADMIN [^\n]*main[^\n]* the contract\n.*state=revoked a policy denies.*state=active`, strings.Join(lines, "\n"))
	})
	assert.NotContains(t, o.admin.coppice("audit", "--json")+o.admin.coppice("encryption", "show", "--json")+theStack.Logs(1<<20), o.token)
}

func changeKeys(o *keyOwner) {
	t, w := o.t, o.startWork()
	o.developer.coppice("suspend", w.id)
	packs := o.stored("packs", "*")
	require.NotEmpty(t, packs)
	require.Equal(t, keyUnset, o.status().GetState())
	require.Contains(t, o.admin.fails("encryption", "rotate"), "no key of its own")

	o.mustSet(o.token, o.keyFlags("main")...)
	first := o.requireRewrapped()

	o.vault(o.name+"/keys/main/rotate", nil)
	rotation := &v1.RotateEncryptionKeyRequest{RequestId: "once"}
	require.NoError(t, errorOf(o.admin.Encryption.RotateEncryptionKey(o.ctx, rotation)))
	second := o.requireRewrapped()
	require.NotEqual(t, first, second)
	require.NoError(t, errorOf(o.admin.Encryption.RotateEncryptionKey(o.ctx, rotation)))
	require.Equal(t, second, o.requireRewrapped())
	o.vault(o.name+"/keys/main/config", map[string]any{"min_decryption_version": 2})

	t.Log("to another key, over TLS")
	target, err := url.Parse(o.root.Address())
	require.NoError(t, err)
	secure := httptest.NewTLSServer(httputil.NewSingleHostReverseProxy(target))
	defer secure.Close()
	authority := filepath.Join(t.TempDir(), "ca.pem")
	require.NoError(t, os.WriteFile(authority, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: secure.Certificate().Raw}), 0o600))
	o.vault(o.name+"/keys/next", nil)
	flags := []string{"--vault", secure.URL, "--mount", o.name, "--key", "next"}
	output, _ := o.set(o.token, flags...)
	require.Contains(t, output, "certificate")
	o.mustSet(o.token, append(flags, "--ca-file", authority)...)
	require.NotEqual(t, second, o.requireRewrapped())
	require.Regexp(t, `(?s)active.*/keys/next.*takes at most`, o.viewer.coppice("encryption", "show"))

	o.admin.coppice("encryption", "unset")
	require.Empty(t, o.requireRewrapped())
	require.NoError(t, o.root.Sys().Unmount(o.name))
	require.Equal(t, packs, o.stored("packs", "*"))
	require.NoError(t, os.RemoveAll(theStack.Volume("snapshots", w.id)))
	o.developer.coppice("restore", w.id)
	o.requireRestored(w)
}

func surviveOutages(o *keyOwner) {
	t, w := o.t, o.startWork()
	o.mustSet(o.token, o.keyFlags("main")...)
	o.relay.SetFault(func(w http.ResponseWriter, _ *http.Request) bool {
		http.Error(w, `{"errors": ["encryption key not found"]}`, http.StatusInternalServerError)
		return true
	})
	o.await(keyUnreachable, "answered with an error")
	require.Equal(t, "at work", o.read(w.id))
	o.developer.coppice("snapshot", "--wait-stored", w.id)
	require.Contains(t, o.admin.fails("encryption", "unset"), "must work")
	replacement := o.newToken()
	o.mustSet(replacement)
	o.relay.SetFault(nil)
	o.await(keyActive, "^$")

	require.NoError(t, o.root.Auth().Token().RevokeTree(replacement))
	o.await(keyUnreachable, "refuses the credentials")
	powerless := o.vault("auth/token/create", map[string]any{"policies": []string{"default"}}).Auth.ClientToken
	for _, token := range []string{"mistyped", powerless} {
		output, _ := o.set(token)
		require.Contains(t, output, "nothing has changed")
	}
	o.mustSet(o.token)
	require.Equal(t, keyActive, o.status().GetState())
	require.EqualValues(t, 1, o.awaitSession(w.id, v1.SessionState_SESSION_STATE_RUNNING).GetGeneration(), "the session must not have been stopped")
}

func refuseBadKeys(o *keyOwner) {
	t := o.t
	// The stack may reach 127.0.0.1, and no other address of this namespace.
	listener, err := net.Listen("tcp", "127.0.0.2:0")
	require.NoError(t, err)
	defer listener.Close()
	var reached atomic.Bool
	go func() {
		if conn, err := listener.Accept(); err == nil {
			reached.Store(true)
			conn.Close()
		}
	}()
	unlisted := listener.Addr().String()
	serve := func(handler http.HandlerFunc) []string {
		server := httptest.NewServer(handler)
		t.Cleanup(server.Close)
		return []string{"--vault", server.URL, "--key", "main"}
	}
	o.vault(o.name+"/keys/signing", map[string]any{"type": "ed25519"})
	withoutNames := o.vault("auth/token/create", map[string]any{"policies": []string{o.name}, "no_default_policy": true}).Auth.ClientToken
	const arn, accessKey = "arn:aws:kms:eu-west-1:111122223333:alias/main", `{"AccessKeyId": "id", "SecretAccessKey": "secret"}`

	for _, c := range []struct {
		credentials string
		flags       []string
		output      string
	}{
		{o.token, nil, "name a key"},
		{o.token, o.keyFlags("absent"), "no such key"},
		{o.token, o.keyFlags("signing"), "not of a kind"},
		{o.token, o.keyFlags("../main"), "name"},
		{withoutNames, o.keyFlags("main"), "default policy"},
		{o.token, []string{"--vault", "unix:///run/vault.sock", "--key", "main"}, "must be a URL"},
		{o.token, []string{"--vault", "http://" + unlisted, "--key", "main"}, "in the clear"},
		{o.token, []string{"--vault", "https://" + unlisted, "--key", "main"}, "not a public one"},
		{accessKey, []string{"--kms", arn, "--endpoint", "https://" + unlisted}, "not a public one"},
		{`{"AccessKeyId": "id"}`, []string{"--kms", arn, "--endpoint", o.relay.URL}, "id and secret"},
		{o.token, serve(func(w http.ResponseWriter, r *http.Request) {
			http.Redirect(w, r, "http://"+unlisted, http.StatusTemporaryRedirect)
		}), "not a public one"},
		{o.token, serve(func(w http.ResponseWriter, _ *http.Request) {
			http.Error(w, `{"errors": ["the server's own words"]}`, http.StatusBadRequest)
		}), "answered with an error"},
	} {
		output, err := o.set(c.credentials, c.flags...)
		assert.Error(t, err, c.flags)
		assert.Contains(t, output, c.output, c.flags)
		assert.NotContains(t, output, "own words")
	}
	assert.False(t, reached.Load())
	assert.Equal(t, keyUnset, o.status().GetState())
}

func TestAnOwnKeyInKMSIsRevokedBeforeAnyUpload(t *testing.T) {
	t.Parallel()
	endpoint := testbed.Moto(t)["endpoint"].(string)
	service := kms.New(kms.Options{Region: "eu-west-1", BaseEndpoint: &endpoint, Credentials: credentials.NewStaticCredentialsProvider("owner", "owner", "")})
	o := &keyOwner{team: newTeam(t), relay: vaulttest.NewRelay(t, endpoint)}
	created, err := service.CreateKey(o.ctx, &kms.CreateKeyInput{})
	require.NoError(t, err)
	key := created.KeyMetadata
	o.mustSet(`{"AccessKey": {"AccessKeyId": "coppice", "SecretAccessKey": "secret"}}`, "--kms", aws.ToString(key.Arn), "--endpoint", o.relay.URL)
	w := o.startWork()

	o.relay.SetFault(func(w http.ResponseWriter, _ *http.Request) bool {
		w.WriteHeader(http.StatusBadRequest)
		_, _ = io.WriteString(w, `{"__type": "ExpiredTokenException"}`)
		return true
	})
	o.await(keyUnreachable, "refuses the credentials")
	require.Empty(t, o.stored("images", "*"))
	require.NoError(t, errorOf(service.DisableKey(o.ctx, &kms.DisableKeyInput{KeyId: key.KeyId})))
	o.relay.SetFault(nil)
	o.await(keyRevoked, "disabled")
	o.requireCleared(w.id)

	require.NoError(t, errorOf(service.EnableKey(o.ctx, &kms.EnableKeyInput{KeyId: key.KeyId})))
	o.requireRestored(w)
}
