package main

import (
	"crypto/rand"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/hashicorp/vault/api"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/testbed"
	"github.com/coppice/coppice/internal/textfile/textfiletest"
	"github.com/coppice/coppice/plugins/vault/vaulttest"
	vaultv1 "github.com/coppice/coppice/proto/coppice/vault/v1"
)

type object = map[string]any

// policy is the one in docs/vaults.md, for a prefix and a Transit mount.
const policy = `
path "secret/data/%[1]s/*"     { capabilities = ["create", "update", "read"] }
path "secret/metadata/%[1]s/*" { capabilities = ["list", "delete"] }
path "%[1]s/keys/+"    { capabilities = ["create", "update", "read", "delete"] }
path "%[1]s/keys/+/config" { capabilities = ["update"] }
path "%[1]s/encrypt/+" { capabilities = ["update"] }
path "%[1]s/decrypt/+" { capabilities = ["update"] }
`

// tenant is one test case's part of the shared server: a prefix, a Transit mount and a policy, all
// with one name.
type tenant struct {
	t        *testing.T
	name     string
	root     *api.Client
	relay    *vaulttest.Relay
	settings object
	plugin   vaultv1.VaultServiceClient
}

func newTenant(t *testing.T, server object) *tenant {
	root, err := api.NewClient(&api.Config{Address: server["address"].(string)})
	require.NoError(t, err)
	root.SetToken(server["token"].(string))
	root.ClearNamespace()
	n := &tenant{t: t, name: fmt.Sprintf("t%x", rand.Text()[:8]), root: root, relay: vaulttest.NewRelay(t, root.Address())}
	n.write("sys/mounts/"+n.name, object{"type": "transit"})
	n.setPolicy("")
	n.settings = object{"address": n.relay.URL, "token": n.newToken("1h"), "prefix": n.name, "transit_mount": n.name}
	return n
}

func (n *tenant) write(path string, data object) *api.Secret {
	secret, err := n.root.Logical().Write(path, data)
	require.NoError(n.t, err)
	return secret
}

func (n *tenant) delete(path string) {
	_, err := n.root.Logical().Delete(path)
	require.NoError(n.t, err)
}

func (n *tenant) setPolicy(extra string) {
	n.write("sys/policies/acl/"+n.name, object{"policy": fmt.Sprintf(policy, n.name) + extra})
}

func (n *tenant) newToken(period string) string {
	return n.write("auth/token/create", object{"policies": []string{n.name}, "period": period}).Auth.ClientToken
}

func (n *tenant) setKeyEnabled(name string, enabled bool) {
	if enabled {
		n.setPolicy("")
	} else {
		n.setPolicy(fmt.Sprintf(`path "%[1]s/encrypt/%[2]s" { capabilities = ["deny"] }
path "%[1]s/decrypt/%[2]s" { capabilities = ["deny"] }`, n.name, name))
	}
}

func (n *tenant) tryStart(changes object) (err error) {
	settings := maps.Clone(n.settings)
	maps.Copy(settings, changes)
	n.plugin, err = vaulttest.Start(n.t, testbed.Bin(n.t, "coppice-vault-hashicorp"), settings)
	return err
}

func (n *tenant) start(changes object) { require.NoError(n.t, n.tryStart(changes)) }

func (n *tenant) put() error {
	_, err := n.plugin.PutSecret(n.t.Context(), &vaultv1.PutSecretRequest{Name: "s", Value: []byte("hunter2")})
	return err
}

func (n *tenant) get() error {
	_, err := n.plugin.GetSecret(n.t.Context(), &vaultv1.GetSecretRequest{Name: "s"})
	return err
}

func (n *tenant) wrap(key string, create bool) ([]byte, error) {
	response, err := n.plugin.WrapKey(n.t.Context(), &vaultv1.WrapKeyRequest{KeyName: key, Plaintext: []byte("hunter2"), CreateKey: create})
	return response.GetCiphertext(), err
}

// wrapped wraps a data key, and returns a function that unwraps it.
func (n *tenant) wrapped(key string, create bool) (unwrap func() error) {
	ciphertext, err := n.wrap(key, create)
	require.NoError(n.t, err)
	return func() error {
		response, err := n.plugin.UnwrapKey(n.t.Context(), &vaultv1.UnwrapKeyRequest{KeyName: key, Ciphertext: ciphertext})
		if err == nil {
			require.Equal(n.t, "hunter2", string(response.GetPlaintext()))
		}
		return err
	}
}

func (n *tenant) requireError(err error, code codes.Code, text string) {
	n.t.Helper()
	require.Equal(n.t, code, status.Code(err), "%v", err)
	require.ErrorContains(n.t, err, text)
	for _, hidden := range []string{"hunter2", "aHVudGVyMg", n.settings["token"].(string)} {
		require.NotContains(n.t, err.Error(), hidden)
	}
}

func TestAgainstVault(t *testing.T) {
	server := testbed.Vault(t)
	t.Run("conformance", func(t *testing.T) {
		vaulttest.Run(t, vaulttest.Plugin{
			Path: testbed.Bin(t, "coppice-vault-hashicorp"),
			NewVault: func(t *testing.T) vaulttest.Vault {
				n := newTenant(t, server)
				return vaulttest.Vault{Settings: n.settings, SetKeyEnabled: n.setKeyEnabled, SetReachable: n.relay.SetReachable}
			},
		})
	})
	for name, check := range map[string]func(*tenant){
		"a key is rotated, retired and deleted":        keyLifecycle,
		"a customer's key is on a mount of its own":    customerKey,
		"a dead token is an outage until replaced":     tokenFile,
		"a token is renewed":                           renewal,
		"a wrong mount is not an absent secret":        wrongMounts,
		"a soft-deleted or foreign secret is noticed":  manualEdits,
		"a proxy's errors are outages, and say little": proxyErrors,
		"the CA file and namespace are used":           transport,
		"bad settings are refused":                     badSettings,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			check(newTenant(t, server))
		})
	}

	t.Run("a sealed server is an outage", func(t *testing.T) {
		t.Parallel()
		n := newTenant(t, testbed.Vault(t))
		n.start(nil)
		unwrap := n.wrapped("key", true)
		require.NoError(t, n.root.Sys().Seal())
		n.requireError(unwrap(), codes.Unavailable, "sealed")
		n.start(nil)
		n.requireError(n.get(), codes.Unavailable, "sealed")
	})
}

func keyLifecycle(n *tenant) {
	// The root token could make a key just by encrypting.
	n.start(object{"token": n.root.Token()})
	_, err := n.wrap("key", false)
	n.requireError(err, codes.FailedPrecondition, "does not exist")

	key, unwrap := n.name+"/keys/key", n.wrapped("key", true)
	n.write(key+"/rotate", nil)
	require.NoError(n.t, unwrap())
	n.write(key+"/config", object{"min_decryption_version": 2})
	n.requireError(unwrap(), codes.FailedPrecondition, "min_decryption_version")
	n.write(key+"/config", object{"min_decryption_version": 1, "deletion_allowed": true})
	require.NoError(n.t, unwrap())

	// Only OpenBao can soft-delete a key.
	n.relay.SetFault(func(w http.ResponseWriter, _ *http.Request) bool {
		http.Error(w, `{"errors": ["refusing to use soft-deleted key"]}`, http.StatusBadRequest)
		return true
	})
	n.requireError(unwrap(), codes.FailedPrecondition, "soft-deleted")
	n.relay.SetFault(nil)

	n.delete(key)
	n.requireError(unwrap(), codes.FailedPrecondition, "does not exist")
}

func customerKey(n *tenant) {
	mount := "customers/" + n.name
	n.write("sys/mounts/"+mount, object{"type": "transit"})
	n.write(mount+"/keys/own.key", object{"derived": true, "type": "chacha20-poly1305"})
	n.write(mount+"/keys/signing", object{"type": "ed25519"})
	n.setPolicy(fmt.Sprintf(`path "%s/*" { capabilities = ["read", "update"] }`, mount))
	n.start(nil)
	unwrap := n.wrapped(mount+"/keys/own.key", false)
	require.NoError(n.t, unwrap())
	_, err := n.wrap(mount+"/keys/signing", false)
	n.requireError(err, codes.InvalidArgument, "aes256-gcm96")
	_, err = n.wrap(mount+"/../keys/own.key", false)
	n.requireError(err, codes.InvalidArgument, "not a key's name")
	n.setPolicy("")
	n.requireError(unwrap(), codes.FailedPrecondition, "denied")
}

func tokenFile(n *tenant) {
	file, token := filepath.Join(n.t.TempDir(), "token"), n.settings["token"].(string)
	require.NoError(n.t, os.WriteFile(file, textfiletest.OnWindows(token + "\n\n")["UTF-16LE"], 0o600))
	n.start(object{"token": "", "token_file": file})
	unwrap := n.wrapped("key", true)
	n.write("auth/token/revoke", object{"token": token})
	n.requireError(unwrap(), codes.Unavailable, "expired or been revoked")
	require.NoError(n.t, os.WriteFile(file, []byte(token+"\n"+token), 0o600))
	n.requireError(unwrap(), codes.Unavailable, "one Vault token")
	require.NoError(n.t, os.WriteFile(file, []byte(n.newToken("1h")), 0o600))
	require.NoError(n.t, unwrap())
}

func renewal(n *tenant) {
	unrenewed := n.newToken("1h")
	n.start(object{"token": unrenewed, "renew_token": false})
	n.start(nil)
	lastRenewal := func(t require.TestingT, token any) any {
		found, err := n.root.Logical().Write("auth/token/lookup", object{"token": token})
		require.NoError(t, err)
		return found.Data["last_renewal"]
	}
	require.EventuallyWithT(n.t, func(t *assert.CollectT) {
		require.NotNil(t, lastRenewal(t, n.settings["token"]))
	}, time.Minute, 20*time.Millisecond)
	require.Nil(n.t, lastRenewal(n.t, unrenewed))

	// The next renewal comes well before a short lease ends.
	short := &hashicorpVault{settings: settings{Token: n.newToken("150s")}, client: n.root}
	wait, err := short.renewToken()
	require.NoError(n.t, err)
	require.Equal(n.t, 50*time.Second, wait)
}

func wrongMounts(n *tenant) {
	n.start(nil)
	unwrap := n.wrapped("key", true)
	n.start(object{"token": n.root.Token(), "kv_mount": "nowhere", "transit_mount": "nowhere"})
	_, deleteErr := n.plugin.DeleteSecret(n.t.Context(), &vaultv1.DeleteSecretRequest{Name: "s"})
	_, listErr := n.plugin.ListSecrets(n.t.Context(), &vaultv1.ListSecretsRequest{})
	_, wrapErr := n.wrap("key", true)
	for _, err := range []error{n.put(), n.get(), deleteErr, listErr, wrapErr, unwrap()} {
		n.requireError(err, codes.Unavailable, "kv_mount and transit_mount")
	}

	old := n.name + "-kv1"
	n.write("sys/mounts/"+old, object{"type": "kv"})
	n.start(object{"token": n.root.Token(), "kv_mount": old})
	n.requireError(n.put(), codes.Unavailable, "not KV version 2")
	left, err := n.root.Logical().List(old)
	require.NoError(n.t, err)
	require.Nil(n.t, left)
}

func manualEdits(n *tenant) {
	n.start(nil)
	path := "secret/data/" + n.name + "/s"
	require.NoError(n.t, n.put())
	n.delete(path)
	n.requireError(n.get(), codes.NotFound, "no secret")
	n.write(path, object{"data": object{"password": "hunter2"}})
	n.requireError(n.get(), codes.DataLoss, "set the secret again")
	n.write(path, object{"data": object{"format": "2"}})
	n.requireError(n.get(), codes.Unimplemented, "upgrade Coppice")
	require.NoError(n.t, n.put())
	require.NoError(n.t, n.get())
}

func proxyErrors(n *tenant) {
	n.start(nil)
	unwrap := n.wrapped("key", true)
	for _, code := range []int{http.StatusOK, http.StatusBadRequest, http.StatusForbidden, http.StatusNotFound, http.StatusBadGateway} {
		for _, asJSON := range []bool{false, true} {
			n.relay.SetFault(func(w http.ResponseWriter, r *http.Request) bool {
				body, _ := io.ReadAll(r.Body)
				echo := []byte("permission denied to " + r.Header.Get("X-Vault-Token") + " for " + string(body))
				if asJSON && code != http.StatusOK {
					echo, _ = json.Marshal(object{"errors": []string{string(echo)}})
				}
				w.WriteHeader(code)
				_, _ = w.Write(echo)
				return true
			})
			for _, err := range []error{n.put(), n.get(), unwrap()} {
				n.requireError(err, codes.Unavailable, "Vault at")
			}
		}
	}
}

func transport(n *tenant) {
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		http.Error(w, `{"errors": ["namespace `+r.Header.Get("X-Vault-Namespace")+`"]}`, http.StatusBadRequest)
	}))
	defer server.Close()
	file := filepath.Join(n.t.TempDir(), "ca.pem")
	certificate := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})
	require.NoError(n.t, os.WriteFile(file, textfiletest.OnWindows(string(certificate))["UTF-8 with a mark"], 0o600))
	n.start(object{"address": server.URL, "renew_token": false})
	n.requireError(n.get(), codes.Unavailable, "unknown authority")
	n.start(object{"address": server.URL, "ca_file": file, "namespace": "team/a"})
	n.requireError(n.get(), codes.Unavailable, "namespace team/a")
}

func badSettings(n *tenant) {
	for text, changes := range map[string]object{
		"address must":    {"address": "http://me:hunter2@127.0.0.1:1"},
		"either token":    {"token_file": os.DevNull},
		"no such file":    {"token": "", "token_file": filepath.Join(n.t.TempDir(), "missing")},
		"one Vault token": {"token": "hunter2 hunter2"},
		"prefix must":     {"prefix": "a/../b"},
		"ca_file must":    {"ca_file": os.DevNull},
		"unknown field":   {"mount": "kv"},
	} {
		n.requireError(n.tryStart(changes), codes.InvalidArgument, text)
	}
}
