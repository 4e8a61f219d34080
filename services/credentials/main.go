// The credentials service holds secrets, keys and certificate authorities in a vault, and refreshes OAuth
// tokens. It calls no other service. Any number may share one Redis and one vault.
package main

import (
	"context"
	"errors"
	"path/filepath"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/daemon"
	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/services/credentials/internal/keyservice"
	"github.com/coppice/coppice/services/credentials/internal/oauth"
	"github.com/coppice/coppice/services/credentials/internal/server"
	"github.com/coppice/coppice/services/credentials/internal/vaults"
)

func main() {
	daemon.Main("credentials", run)
}

func run(ctx context.Context, settings config.Config) error {
	if !filepath.IsAbs(settings.Credentials.StateDir) {
		return errors.New("credentials.state_dir must be an absolute path")
	}
	providers, err := oauth.NewProviders(settings.Gateway)
	if err != nil {
		return err
	}
	connector, err := keyservice.NewConnector(settings)
	if err != nil {
		return err
	}
	db, err := database.Open(settings.Redis)
	if err != nil {
		return err
	}
	defer db.Close()
	if err := db.CheckLayout(ctx); err != nil {
		return err
	}
	pair, err := vaults.Start(settings)
	if err != nil {
		return err
	}
	defer pair.Close()
	return server.Run(ctx, settings.Credentials, db, pair, providers, connector)
}
