// The credentials service keeps secrets and the audit log, and wraps data keys,
// through a vault plugin. Any number may share one Redis and one vault.
package main

import (
	"context"
	"errors"
	"path/filepath"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/daemon"
	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/rpc"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	"github.com/coppice/coppice/services/credentials/internal/foreign"
	"github.com/coppice/coppice/services/credentials/internal/oauth"
	"github.com/coppice/coppice/services/credentials/internal/server"
	"github.com/coppice/coppice/services/credentials/internal/vaults"
)

func main() {
	daemon.Main("credentials", run)
}

func run(ctx context.Context, settings config.Config) error {
	own := settings.Credentials
	if !filepath.IsAbs(own.StateDir) {
		return errors.New("credentials.state_dir must be an absolute path")
	}
	providers, err := oauth.NewProviders(settings.Gateway)
	if err != nil {
		return err
	}
	services, err := foreign.NewServices(settings)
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
	snapshotter, err := rpc.Dial(settings.Snapshotter.Listen, rpc.SendControlPlane(db.ControlPlane))
	if err != nil {
		return err
	}
	defer snapshotter.Close()
	return server.Run(ctx, own, db, pair, providers, services, snapshotterv1.NewArchiveServiceClient(snapshotter))
}
