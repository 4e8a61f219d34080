// The credentials service wraps data keys, through a vault plugin.
package main

import (
	"context"
	"errors"
	"path/filepath"

	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/daemon"
	"github.com/coppice/coppice/internal/pluginhost"
	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/plugins/vault"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	vaultv1 "github.com/coppice/coppice/proto/coppice/vault/v1"
	"github.com/coppice/coppice/services/credentials/internal/keys"
)

func main() {
	daemon.Main("credentials", run)
}

func run(ctx context.Context, settings config.Config) error {
	own := settings.Credentials
	if !filepath.IsAbs(own.StateDir) {
		return errors.New("credentials.state_dir must be an absolute path")
	}
	plugin, err := pluginhost.Start(pluginhost.Spec{
		Contract: vault.Contract,
		Path:     pluginhost.Path(settings.PluginDir, vault.Contract, own.Vault.Name),
		Settings: own.Vault.Settings,
		StateDir: filepath.Join(own.StateDir, vault.Contract.Kind+"-"+own.Vault.Name),
	})
	if err != nil {
		return err
	}
	defer plugin.Close()

	listener, err := rpc.Listen(own.Listen)
	if err != nil {
		return err
	}
	server := rpc.NewServer()
	credentialsv1.RegisterKeyServiceServer(server, keys.NewServer(own.Vault.Name, vaultv1.NewVaultServiceClient(plugin)))
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	return rpc.Serve(ctx, server, listener)
}
