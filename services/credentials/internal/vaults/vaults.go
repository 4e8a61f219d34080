// Package vaults is the vault plugin and, during a migration, the one before it.
package vaults

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"reflect"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/pluginhost"
	"github.com/coppice/coppice/internal/record"
	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/plugins/vault"
	vaultv1 "github.com/coppice/coppice/proto/coppice/vault/v1"
)

// Timeout bounds one operation, so that a vault that hangs holds up nothing for good.
const Timeout = 30 * time.Second

// Vault is one running plugin.
type Vault struct {
	Name string
	vaultv1.VaultServiceClient
}

// Pair writes to the present vault, and reads from the first that has the thing.
type Pair struct {
	Present Vault
	// Previous is nil unless a migration is configured.
	Previous *Vault
	plugins  []*pluginhost.Plugin
}

// Start runs the configured plugins.
func Start(conf config.Config) (*Pair, error) {
	settings := conf.Credentials
	present, previous := settings.Vault, settings.PreviousVault
	if previous.Name == present.Name && (len(previous.Settings)+len(present.Settings) == 0 || reflect.DeepEqual(previous, present)) {
		return nil, errors.New("credentials.previous_vault is the same as credentials.vault: name the new vault in credentials.vault")
	}
	pair := &Pair{}
	start := func(choice config.Plugin) (Vault, error) {
		plugin, err := pluginhost.Start(pluginhost.Find(conf, vault.Contract, choice, filepath.Join(settings.StateDir, vault.Contract.Kind+"-"+choice.Name)))
		if err == nil {
			pair.plugins = append(pair.plugins, plugin)
		}
		return Vault{Name: choice.Name, VaultServiceClient: vaultv1.NewVaultServiceClient(plugin)}, err
	}
	var err error
	if pair.Present, err = start(present); err != nil || previous.Name == "" {
		return pair, err
	}
	pair.Previous = &Vault{}
	if *pair.Previous, err = start(previous); err != nil {
		pair.Close()
		return nil, fmt.Errorf("credentials.previous_vault: %w", err)
	}
	return pair, nil
}

// Close ends the plugins.
func (p *Pair) Close() {
	for _, plugin := range p.plugins {
		plugin.Close()
	}
}

// All lists the vaults, the present one first.
func (p *Pair) All() []Vault {
	if p.Previous == nil {
		return []Vault{p.Present}
	}
	return []Vault{p.Present, *p.Previous}
}

// Put keeps a record under a name.
func (p *Pair) Put(ctx context.Context, name string, r record.Record) error {
	data, err := record.Marshal(r)
	if err != nil {
		return err
	}
	return p.Present.put(ctx, name, data)
}

// Get reads a record. An absent one is NotFound.
func (p *Pair) Get(ctx context.Context, name string, r record.Record) error {
	data, err := p.Present.get(ctx, name)
	if status.Code(err) == codes.NotFound && p.Previous != nil {
		data, err = p.Previous.get(ctx, name)
	}
	if err != nil {
		return err
	}
	return record.Unmarshal(data, r)
}

// Delete removes a record from both vaults.
func (p *Pair) Delete(ctx context.Context, name string) error {
	ctx, cancel := context.WithTimeout(ctx, Timeout)
	defer cancel()
	for _, v := range p.All() {
		if _, err := v.DeleteSecret(ctx, &vaultv1.DeleteSecretRequest{Name: name}); err != nil {
			return v.explain(err)
		}
	}
	return nil
}

// List names the records of both vaults that begin with prefix.
func (p *Pair) List(ctx context.Context, prefix string) (names []string, err error) {
	ctx, cancel := context.WithTimeout(ctx, Timeout)
	defer cancel()
	for _, v := range p.All() {
		for request := (&vaultv1.ListSecretsRequest{Prefix: prefix}); ; {
			page, err := v.ListSecrets(ctx, request)
			if err != nil {
				return nil, v.explain(err)
			}
			names = append(names, page.GetNames()...)
			if request.PageToken = page.GetNextPageToken(); request.GetPageToken() == "" {
				break
			}
		}
	}
	return names, nil
}

// Move sees to it that the present vault has a record, and reports whether that
// took a copy. Nobody else may write the record meanwhile. One that is in
// neither vault is NotFound.
func (p *Pair) Move(ctx context.Context, name string) (moved bool, err error) {
	if _, err := p.Present.get(ctx, name); status.Code(err) != codes.NotFound || p.Previous == nil {
		return false, err
	}
	data, err := p.Previous.get(ctx, name)
	if err != nil {
		return false, err
	}
	if err := p.Present.put(ctx, name, data); err != nil {
		return false, err
	}
	copied, err := p.Present.get(ctx, name)
	if err == nil && !bytes.Equal(copied, data) {
		// Left there, it would hide the original.
		_, err = p.Present.DeleteSecret(ctx, &vaultv1.DeleteSecretRequest{Name: name})
		return false, errors.Join(status.Errorf(codes.DataLoss, "the vault %s did not keep %s as it was given", p.Present.Name, name), err)
	}
	return true, err
}

// DeleteKey destroys a wrapping key in both vaults. One that cannot do so keeps the key, by
// then with nothing left to unwrap.
func (p *Pair) DeleteKey(ctx context.Context, name string) error {
	ctx, cancel := context.WithTimeout(ctx, Timeout)
	defer cancel()
	for _, v := range p.All() {
		_, err := v.DeleteKey(ctx, &vaultv1.DeleteKeyRequest{KeyName: name})
		if code := status.Code(err); code == codes.Unimplemented || code == codes.PermissionDenied {
			slog.Warn("delete this unused key from the vault by hand", "vault", v.Name, "key", name, "error", err)
		} else if err != nil {
			return v.explain(err)
		}
	}
	return nil
}

// Get reads a record from this vault alone.
func (v Vault) Get(ctx context.Context, name string, r record.Record) error {
	data, err := v.get(ctx, name)
	if err != nil {
		return err
	}
	return record.Unmarshal(data, r)
}

func (v Vault) get(ctx context.Context, name string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, Timeout)
	defer cancel()
	response, err := v.GetSecret(ctx, &vaultv1.GetSecretRequest{Name: name})
	return response.GetValue(), v.explain(err)
}

func (v Vault) put(ctx context.Context, name string, data []byte) error {
	ctx, cancel := context.WithTimeout(ctx, Timeout)
	defer cancel()
	_, err := v.PutSecret(ctx, &vaultv1.PutSecretRequest{Name: name, Value: data})
	return v.explain(err)
}

func (v Vault) explain(err error) error { return rpc.Wrap(err, "the vault "+v.Name) }

// Tally counts what a migration has seen.
type Tally struct{ Total, Moved uint32 }

// Add counts one thing.
func (t *Tally) Add(moved bool) {
	t.Total++
	if moved {
		t.Moved++
	}
}
