// Package vaults gives access to the vault plugin and, during a migration, to the previous one.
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

// Timeout limits each operation, so that a hung vault cannot block callers for ever.
const Timeout = 30 * time.Second

// Vault is one running plugin.
type Vault struct {
	Name string
	vaultv1.VaultServiceClient
}

// Pair writes to the current vault. It reads from the current vault first, and then from the previous one.
type Pair struct {
	Current Vault
	// Previous is nil unless a migration is configured.
	Previous *Vault
	plugins  []*pluginhost.Plugin
}

// Start runs the configured plugins.
func Start(conf config.Config) (*Pair, error) {
	settings := conf.Credentials
	current, previous := settings.Vault, settings.PreviousVault
	if previous.Name == current.Name && (len(previous.Settings)+len(current.Settings) == 0 || reflect.DeepEqual(previous, current)) {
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
	if pair.Current, err = start(current); err != nil || previous.Name == "" {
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

// All lists the vaults, the current one first.
func (p *Pair) All() []Vault {
	if p.Previous == nil {
		return []Vault{p.Current}
	}
	return []Vault{p.Current, *p.Previous}
}

// Put stores a record in the current vault.
func (p *Pair) Put(ctx context.Context, name string, r record.Record) error {
	data, err := record.Marshal(r)
	if err != nil {
		return err
	}
	return p.Current.put(ctx, name, data)
}

// Get reads a record. An absent one is NotFound.
func (p *Pair) Get(ctx context.Context, name string, r record.Record) error {
	data, err := p.Current.get(ctx, name)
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
			return v.wrapError(err)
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
				return nil, v.wrapError(err)
			}
			names = append(names, page.GetNames()...)
			if request.PageToken = page.GetNextPageToken(); request.GetPageToken() == "" {
				break
			}
		}
	}
	return names, nil
}

// Copy makes sure that the current vault has a record, and reports whether it had to be copied from the
// previous one. The caller must exclude other writers of the record. It fails with NotFound if neither
// vault has it.
func (p *Pair) Copy(ctx context.Context, name string) (moved bool, err error) {
	if _, err := p.Current.get(ctx, name); status.Code(err) != codes.NotFound || p.Previous == nil {
		return false, err
	}
	data, err := p.Previous.get(ctx, name)
	if err != nil {
		return false, err
	}
	if err := p.Current.put(ctx, name, data); err != nil {
		return false, err
	}
	copied, err := p.Current.get(ctx, name)
	if err == nil && !bytes.Equal(copied, data) {
		// Delete the bad copy, which would otherwise hide the original.
		_, err = p.Current.DeleteSecret(ctx, &vaultv1.DeleteSecretRequest{Name: name})
		return false, errors.Join(status.Errorf(codes.DataLoss, "the vault %s returned a different value for %s than was written", p.Current.Name, name), err)
	}
	return true, err
}

// DeleteKey destroys a wrapping key in both vaults. If a vault does not allow that, it logs the key's name
// for the operator; nothing that the key wrapped is left by then.
func (p *Pair) DeleteKey(ctx context.Context, name string) error {
	ctx, cancel := context.WithTimeout(ctx, Timeout)
	defer cancel()
	for _, v := range p.All() {
		_, err := v.DeleteKey(ctx, &vaultv1.DeleteKeyRequest{KeyName: name})
		if code := status.Code(err); code == codes.Unimplemented || code == codes.PermissionDenied {
			slog.Warn("delete this unused key from the vault by hand", "vault", v.Name, "key", name, "error", err)
		} else if err != nil {
			return v.wrapError(err)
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
	return response.GetValue(), v.wrapError(err)
}

func (v Vault) put(ctx context.Context, name string, data []byte) error {
	ctx, cancel := context.WithTimeout(ctx, Timeout)
	defer cancel()
	_, err := v.PutSecret(ctx, &vaultv1.PutSecretRequest{Name: name, Value: data})
	return v.wrapError(err)
}

func (v Vault) wrapError(err error) error { return rpc.Wrap(err, "the vault "+v.Name) }

// Tally counts the items that a migration has checked, and those that it had to move.
type Tally struct{ Total, Moved uint32 }

// Add counts one item.
func (t *Tally) Add(moved bool) {
	t.Total++
	if moved {
		t.Moved++
	}
}
