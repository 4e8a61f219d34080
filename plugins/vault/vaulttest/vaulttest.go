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

// Plugin is what to check.
type Plugin struct {
	// Path is the binary.
	Path string
	// NewVault makes an empty vault.
	NewVault func(t *testing.T) Vault
}

// Vault is a vault that a test may disturb.
type Vault struct {
	// Settings lead the plugin to it.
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
		"a revocation is told from an outage":     revocation,
		"all outlives the plugin":                 restart,
		"bad input is refused":                    badInput,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := &client{t: t, ctx: t.Context(), vault: plugin.NewVault(t)}
			var err error
			c.plugin, err = pluginhost.Start(pluginhost.Spec{Contract: vault.Contract, Path: plugin.Path, Settings: c.vault.Settings, StateDir: t.TempDir()})
			require.NoError(t, err)
			t.Cleanup(c.plugin.Close)
			c.VaultServiceClient = vaultv1.NewVaultServiceClient(c.plugin)
			check(c)
		})
	}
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
	c.put("org/token", []byte("again"))
}

func listing(c *client) {
	names := []string{"a", "a-b", "a/b", "a/b/c", "a/c", "b_c"}
	for _, name := range names {
		c.put(name, []byte("x"))
	}
	for _, prefix := range []string{"", "a", "a/", "a/b", "c"} {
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
	c.requireCode(codes.DataLoss, c.unwrap("one", wrapped[:len(wrapped)/2], purpose))
	wrapped[len(wrapped)-8] ^= 1
	c.requireCode(codes.DataLoss, c.unwrap("one", wrapped, purpose))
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
		_, err = c.WrapKey(c.ctx, &vaultv1.WrapKeyRequest{KeyName: "a", Plaintext: value, CreateKey: true})
		c.requireCode(codes.InvalidArgument, err)
	}
}
