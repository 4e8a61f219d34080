// Package keyservice connects, through the vault plugins, to the key services that hold organisations' own
// keys.
//
// An organisation's admin chooses the address and is less trusted than the operator. So the plugin gets no
// files and no environment, it can reach only the addresses that the gateway allows, and its error
// messages are never passed on.
package keyservice

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/pluginhost"
	"github.com/coppice/coppice/internal/upstream"
	"github.com/coppice/coppice/plugins/vault"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	vaultv1 "github.com/coppice/coppice/proto/coppice/vault/v1"
)

// callTimeout is how long a key service may take before it counts as unreachable.
const callTimeout = 10 * time.Second

// Connector opens keys in organisations' key services.
type Connector struct {
	settings config.Config
	dialer   *upstream.Dialer
	// operatorRoots is the text of gateway.ca_files.
	operatorRoots string
}

// NewConnector returns a connector that can reach only the addresses that the gateway allows.
func NewConnector(settings config.Config) (*Connector, error) {
	dialer, err := upstream.NewDialer(settings.Gateway)
	if err != nil {
		return nil, err
	}
	c := &Connector{settings: settings, dialer: dialer}
	for _, path := range settings.Gateway.CAFiles {
		text, err := os.ReadFile(path)
		if err != nil {
			return nil, fmt.Errorf("gateway.ca_files: %w", err)
		}
		c.operatorRoots += onlyCertificates(string(text)) + "\n"
	}
	return c, nil
}

// Key is one organisation's key, with the plugin that reaches it. Wrap and Unwrap fail
// with a *Failure.
type Key struct {
	name    string
	context map[string]string
	plugin  *pluginhost.Plugin
	client  vaultv1.VaultServiceClient
	relay   *relay
}

// Open starts a plugin for a key that has passed Check.
func (c *Connector) Open(org string, key *coppicev1.EncryptionKey, login *coppicev1.EncryptionCredentials) (*Key, error) {
	relay, err := startRelay(c.dialer)
	if err != nil {
		return nil, err
	}
	restrictions := vault.Foreign{Socket: relay.listener.Addr().String(), CAPEM: key.GetCaPem()}
	if restrictions.CAPEM == "" {
		restrictions.CAPEM, restrictions.SystemRoots = c.operatorRoots, true
	}
	pluginName, keyName, settings := pluginFor(key, login)
	settings["foreign"] = restrictions
	spec := pluginhost.Find(c.settings, vault.Contract, config.Plugin{Name: pluginName, Settings: settings}, filepath.Join(c.settings.Credentials.StateDir, "own-keys"))
	// The operator's variables are for the operator's vault.
	spec.Env = nil
	plugin, err := pluginhost.Start(spec)
	if err != nil {
		relay.close()
		return nil, err
	}
	return &Key{
		name: keyName, context: map[string]string{"coppice-owner": "org-" + org},
		plugin: plugin, client: vaultv1.NewVaultServiceClient(plugin), relay: relay,
	}, nil
}

// Close ends the plugin.
func (k *Key) Close() {
	k.plugin.Close()
	k.relay.close()
}

// Wrap encrypts under the key's newest version.
func (k *Key) Wrap(ctx context.Context, plaintext []byte) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	response, err := k.client.WrapKey(ctx, &vaultv1.WrapKeyRequest{KeyName: k.name, Plaintext: plaintext, Context: k.context})
	if err == nil && len(response.GetCiphertext()) > vault.MaxDataKeySize {
		return nil, ErrInvalidResponse
	}
	return response.GetCiphertext(), classify(err, k.relay.lastDialError())
}

// Unwrap reverses Wrap.
func (k *Key) Unwrap(ctx context.Context, ciphertext []byte) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	response, err := k.client.UnwrapKey(ctx, &vaultv1.UnwrapKeyRequest{KeyName: k.name, Ciphertext: ciphertext, Context: k.context})
	return response.GetPlaintext(), classify(err, k.relay.lastDialError())
}
