// Package vaulttest checks a vault plugin's binary against the contract.
package vaulttest

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/pluginhost"
	"github.com/coppice/coppice/plugins/vault"
	vaultv1 "github.com/coppice/coppice/proto/coppice/vault/v1"
)

// Plugin describes the plugin to test.
type Plugin struct {
	// Path is the binary.
	Path string
	// NewVault makes an empty vault.
	NewVault func(t *testing.T) Vault
}

// Vault is a vault in which a test can inject faults.
type Vault struct {
	// Settings are the plugin's settings for this vault.
	Settings map[string]any
	// SetKeyEnabled revokes a key, or undoes that, as the key's owner would.
	SetKeyEnabled func(name string, enabled bool)
	// SetReachable begins or ends an outage.
	SetReachable func(reachable bool)
}

// Run checks a plugin. Each case has a vault of its own.
func Run(t *testing.T, plugin Plugin) {
	for name, check := range map[string]func(*client){
		"secrets are kept, replaced and deleted":  secrets,
		"lists are paged and by prefix":           listing,
		"a data key is bound to key and context":  binding,
		"a key is made once, and only on request": creation,
		"a revocation differs from an outage":     revocation,
		"a deleted key unwraps nothing":           deletion,
		"concurrent writers all succeed":          racingWriters,
		"similar names are kept apart":            similarNames,
		"data survives a restart":                 restart,
		"bad input is refused":                    badInput,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := &client{t: t, ctx: t.Context(), vault: plugin.NewVault(t)}
			var err error
			c.plugin, err = start(t, plugin.Path, c.vault.Settings)
			require.NoError(t, err)
			c.VaultServiceClient = vaultv1.NewVaultServiceClient(c.plugin)
			check(c)
		})
	}
}

// Start runs a plugin until the test ends, for the plugin's own tests.
func Start(t *testing.T, path string, settings map[string]any) (vaultv1.VaultServiceClient, error) {
	plugin, err := start(t, path, settings)
	return vaultv1.NewVaultServiceClient(plugin), err
}

func start(t *testing.T, path string, settings map[string]any) (*pluginhost.Plugin, error) {
	plugin, err := pluginhost.Start(pluginhost.Spec{Contract: vault.Contract, Path: path, Settings: settings, StateDir: t.TempDir()})
	if err == nil {
		t.Cleanup(plugin.Close)
	}
	return plugin, err
}

type client struct {
	vaultv1.VaultServiceClient
	t      *testing.T
	ctx    context.Context
	vault  Vault
	plugin *pluginhost.Plugin
}

var (
	dataKey = []byte("0123456789abcdef0123456789abcde\xff")
	purpose = map[string]string{"owner": "acme", "use": "test"}
)

func (c *client) put(name string, value []byte) string {
	response, err := c.PutSecret(c.ctx, &vaultv1.PutSecretRequest{Name: name, Value: value})
	require.NoError(c.t, err)
	return response.GetVersion()
}

func (c *client) get(name string) (*vaultv1.GetSecretResponse, error) {
	return c.GetSecret(c.ctx, &vaultv1.GetSecretRequest{Name: name})
}

func (c *client) wrap(key string, create bool) ([]byte, error) {
	response, err := c.WrapKey(c.ctx, &vaultv1.WrapKeyRequest{KeyName: key, Plaintext: dataKey, Context: purpose, CreateKey: create})
	return response.GetCiphertext(), err
}

func (c *client) mustWrap(key string) []byte {
	wrapped, err := c.wrap(key, true)
	require.NoError(c.t, err)
	return wrapped
}

func (c *client) unwrap(key string, wrapped []byte, pairs map[string]string) error {
	response, err := c.UnwrapKey(c.ctx, &vaultv1.UnwrapKeyRequest{KeyName: key, Ciphertext: wrapped, Context: pairs})
	if err == nil {
		require.Equal(c.t, dataKey, response.GetPlaintext())
	}
	return err
}

func (c *client) requireCode(code codes.Code, err error) {
	c.t.Helper()
	require.Equal(c.t, code, status.Code(err), "%v", err)
}

func secrets(c *client) {
	large := make([]byte, vault.MaxSecretSize)
	rand.Read(large)
	c.put("org/token/below", []byte("other"))
	var versions []string
	for _, value := range [][]byte{[]byte("a\r\n\x00\xff"), large, []byte("x")} {
		version := c.put("org/token", value)
		require.NotContains(c.t, versions, version)
		versions = append(versions, version)
		got, err := c.get("org/token")
		require.NoError(c.t, err)
		require.Equal(c.t, value, got.GetValue())
		require.Equal(c.t, version, got.GetVersion())
	}
	for range 2 {
		_, err := c.DeleteSecret(c.ctx, &vaultv1.DeleteSecretRequest{Name: "org/token"})
		require.NoError(c.t, err)
		_, err = c.get("org/token")
		c.requireCode(codes.NotFound, err)
	}
	_, err := c.get("org/token/below")
	require.NoError(c.t, err)
	require.NotContains(c.t, versions, c.put("org/token", []byte("again")))
}

func racingWriters(c *client) {
	versions, errs := make([]string, 4), make([]error, 4)
	var writers sync.WaitGroup
	for i := range versions {
		writers.Go(func() {
			response, err := c.PutSecret(c.ctx, &vaultv1.PutSecretRequest{Name: "new", Value: []byte{byte(i)}})
			versions[i], errs[i] = response.GetVersion(), err
		})
	}
	writers.Wait()
	require.NoError(c.t, errors.Join(errs...))
	got, err := c.get("new")
	require.NoError(c.t, err)
	require.Equal(c.t, []byte{byte(slices.Index(versions, got.GetVersion()))}, got.GetValue())
}

func similarNames(c *client) {
	names := []string{"a", "A", "-a", "a-", "_a_", "a-AbCdEf"}
	for _, name := range names {
		c.put(name, []byte(name))
	}
	first := c.mustWrap(names[0])
	for _, name := range names[1:] {
		got, err := c.get(name)
		require.NoError(c.t, err)
		require.Equal(c.t, name, string(got.GetValue()))
		require.NoError(c.t, c.unwrap(name, c.mustWrap(name), purpose))
		c.requireCode(codes.DataLoss, c.unwrap(name, first, purpose))
	}
}

func listing(c *client) {
	names := []string{"a", "a-b", "a/b", "a/b/c", "a/c", "b_c"}
	for _, name := range names {
		c.put(name, []byte("x"))
	}
	for _, prefix := range []string{"", "a", "a/", "a/b", "c", "../", "a*"} {
		want := slices.DeleteFunc(slices.Clone(names), func(name string) bool { return !strings.HasPrefix(name, prefix) })
		require.EventuallyWithT(c.t, func(t *assert.CollectT) {
			var got []string
			for request := (&vaultv1.ListSecretsRequest{Prefix: prefix, PageSize: 2}); ; {
				page, err := c.ListSecrets(c.ctx, request)
				require.NoError(t, err)
				require.LessOrEqual(t, len(page.GetNames()), 2)
				got = append(got, page.GetNames()...)
				if request.PageToken = page.GetNextPageToken(); request.GetPageToken() == "" {
					break
				}
			}
			require.ElementsMatch(t, want, got, "prefix %q", prefix)
		}, time.Minute, 50*time.Millisecond)
	}
}

func binding(c *client) {
	wrapped := c.mustWrap("one")
	c.mustWrap("two")
	require.False(c.t, bytes.Contains(wrapped, dataKey))
	require.NoError(c.t, c.unwrap("one", wrapped, purpose))
	c.requireCode(codes.DataLoss, c.unwrap("two", wrapped, purpose))
	for _, other := range []map[string]string{nil, {"owner": "acme"}, {"owner": "evil", "use": "test"}, {"owner": "acmeusetest"}} {
		c.requireCode(codes.DataLoss, c.unwrap("one", wrapped, other))
	}
	for _, damaged := range [][]byte{nil, wrapped[:len(wrapped)/2], bytes.Repeat([]byte{0xff}, 2<<20)} {
		c.requireCode(codes.DataLoss, c.unwrap("one", damaged, purpose))
	}
	wrapped[len(wrapped)-8] ^= 1
	c.requireCode(codes.DataLoss, c.unwrap("one", wrapped, purpose))

	largest := bytes.Repeat([]byte{0xff}, vault.MaxDataKeySize)
	sealed, err := c.WrapKey(c.ctx, &vaultv1.WrapKeyRequest{KeyName: "one", Plaintext: largest})
	require.NoError(c.t, err)
	opened, err := c.UnwrapKey(c.ctx, &vaultv1.UnwrapKeyRequest{KeyName: "one", Ciphertext: sealed.GetCiphertext()})
	require.NoError(c.t, err)
	require.Equal(c.t, largest, opened.GetPlaintext())
}

func creation(c *client) {
	_, err := c.wrap("key", false)
	c.requireCode(codes.FailedPrecondition, err)
	c.requireCode(codes.FailedPrecondition, c.unwrap("key", c.mustWrap("other"), purpose))

	wrapped, errs := make([][]byte, 8), make([]error, 8)
	var callers sync.WaitGroup
	for i := range wrapped {
		callers.Go(func() { wrapped[i], errs[i] = c.wrap("key", true) })
	}
	callers.Wait()
	require.NoError(c.t, errors.Join(errs...))
	for _, ciphertext := range wrapped {
		require.NoError(c.t, c.unwrap("key", ciphertext, purpose))
	}
	_, err = c.wrap("key", false)
	require.NoError(c.t, err)
}

func deletion(c *client) {
	wrapped, other := c.mustWrap("key"), c.mustWrap("key-2")
	for range 2 {
		_, err := c.DeleteKey(c.ctx, &vaultv1.DeleteKeyRequest{KeyName: "key"})
		if status.Code(err) == codes.Unimplemented {
			c.t.Skip("the plugin does not delete keys, which is optional")
		}
		require.NoError(c.t, err)
	}
	require.Error(c.t, c.unwrap("key", wrapped, purpose))
	require.NoError(c.t, c.unwrap("key-2", other, purpose))
}

func revocation(c *client) {
	wrapped := c.mustWrap("key")
	c.put("secret", []byte("x"))
	c.vault.SetKeyEnabled("key", false)
	c.requireCode(codes.FailedPrecondition, c.unwrap("key", wrapped, purpose))
	_, err := c.wrap("key", true)
	c.requireCode(codes.FailedPrecondition, err)
	c.vault.SetKeyEnabled("key", true)
	require.NoError(c.t, c.unwrap("key", wrapped, purpose))

	c.vault.SetReachable(false)
	c.requireCode(codes.Unavailable, c.unwrap("key", wrapped, purpose))
	_, err = c.wrap("key", true)
	c.requireCode(codes.Unavailable, err)
	_, err = c.get("secret")
	c.requireCode(codes.Unavailable, err)
	c.vault.SetReachable(true)
	require.NoError(c.t, c.unwrap("key", wrapped, purpose))
}

func restart(c *client) {
	wrapped := c.mustWrap("key")
	c.put("secret", []byte("x"))
	killed := c.plugin.PID()
	require.NoError(c.t, syscall.Kill(killed, syscall.SIGKILL))
	require.Eventually(c.t, func() bool {
		got, _ := c.get("secret")
		return string(got.GetValue()) == "x" && c.plugin.PID() != killed
	}, time.Minute, 10*time.Millisecond)
	require.NoError(c.t, c.unwrap("key", wrapped, purpose))
}

func badInput(c *client) {
	longest := strings.Repeat("n", vault.MaxNameLength)
	c.put(longest, []byte("x"))
	c.mustWrap(longest)
	for _, name := range []string{"", "/a", "a/", "a//b", "../a", "a b", longest + "n"} {
		_, err := c.PutSecret(c.ctx, &vaultv1.PutSecretRequest{Name: name, Value: []byte("x")})
		c.requireCode(codes.InvalidArgument, err)
		_, err = c.get(name)
		c.requireCode(codes.InvalidArgument, err)
		_, err = c.DeleteSecret(c.ctx, &vaultv1.DeleteSecretRequest{Name: name})
		c.requireCode(codes.InvalidArgument, err)
		_, err = c.wrap(name, true)
		c.requireCode(codes.InvalidArgument, err)
	}
	for _, value := range [][]byte{nil, make([]byte, vault.MaxSecretSize+1)} {
		_, err := c.PutSecret(c.ctx, &vaultv1.PutSecretRequest{Name: "a", Value: value})
		c.requireCode(codes.InvalidArgument, err)
	}
	for _, value := range [][]byte{nil, make([]byte, vault.MaxDataKeySize+1)} {
		_, err := c.WrapKey(c.ctx, &vaultv1.WrapKeyRequest{KeyName: "a", Plaintext: value, CreateKey: true})
		c.requireCode(codes.InvalidArgument, err)
	}
}
