// Package foreign uses the key services that organisations name, through the vault
// plugins. Whoever names one is not the operator: a plugin gets no file, no environment
// and no address that the gateway would refuse, and nothing that it says is passed on.
package foreign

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

// callTimeout is how long a key service may take before it counts as away.
const callTimeout = 10 * time.Second

// Services opens keys.
type Services struct {
	settings config.Config
	dialer   *upstream.Dialer
	// operatorRoots is the text of gateway.ca_files.
	operatorRoots string
}

// NewServices reaches only the addresses that the gateway would.
func NewServices(settings config.Config) (*Services, error) {
	dialer, err := upstream.NewDialer(settings.Gateway)
	if err != nil {
		return nil, err
	}
	s := &Services{settings: settings, dialer: dialer}
	for _, path := range settings.Gateway.CAFiles {
		text, err := os.ReadFile(path)
		if err != nil {
			return nil, fmt.Errorf("gateway.ca_files: %w", err)
		}
		s.operatorRoots += plainPEM(string(text)) + "\n"
	}
	return s, nil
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
func (s *Services) Open(org string, key *coppicev1.EncryptionKey, login *coppicev1.EncryptionCredentials) (*Key, error) {
	relay, err := startRelay(s.dialer)
	if err != nil {
		return nil, err
	}
	confined := vault.Foreign{Socket: relay.listener.Addr().String(), CAPEM: key.GetCaPem()}
	if confined.CAPEM == "" {
		confined.CAPEM, confined.SystemRoots = s.operatorRoots, true
	}
	pluginName, keyName, settings := pluginFor(key, login)
	settings["foreign"] = confined
	spec := pluginhost.Find(s.settings, vault.Contract, config.Plugin{Name: pluginName, Settings: settings}, filepath.Join(s.settings.Credentials.StateDir, "own-keys"))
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
		return nil, ErrNonsense
	}
	return response.GetCiphertext(), explain(err, k.relay.problem())
}

// Unwrap reverses Wrap.
func (k *Key) Unwrap(ctx context.Context, ciphertext []byte) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	response, err := k.client.UnwrapKey(ctx, &vaultv1.UnwrapKeyRequest{KeyName: k.name, Ciphertext: ciphertext, Context: k.context})
	return response.GetPlaintext(), explain(err, k.relay.problem())
}
