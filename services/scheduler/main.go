// Command coppice-scheduler is the control plane and the public API. It keeps no
// state of its own, so any number may run.
package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/daemon"
	"github.com/coppice/coppice/internal/rpc"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	"github.com/coppice/coppice/services/scheduler/internal/api"
	"github.com/coppice/coppice/services/scheduler/internal/fleet"
	"github.com/coppice/coppice/services/scheduler/internal/lifecycle"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

const minKeyLength = 32

func main() {
	daemon.Main("scheduler", run)
}

func run(ctx context.Context, settings config.Config) error {
	if err := lifecycle.CheckDefaults(settings.Scheduler); err != nil {
		return fmt.Errorf("scheduler.default_snapshots or scheduler.default_idle: %s", status.Convert(err).Message())
	}
	db, err := store.Open(settings.Redis.URL)
	if err != nil {
		return err
	}
	defer db.Close()
	if err := bootstrap(ctx, db, settings.Scheduler.BootstrapKeyFile); err != nil {
		return err
	}
	nodes := fleet.New(db, settings.Scheduler.NodeTimeout)
	if _, err := nodes.Refresh(ctx); err != nil {
		return err
	}

	public, options, err := listen(settings.Scheduler)
	if err != nil {
		return err
	}
	private, err := rpc.Listen(settings.Scheduler.FleetListen)
	if err != nil {
		return fmt.Errorf("scheduler.fleet_listen: %w", err)
	}

	secrets, err := rpc.Dial(settings.Credentials.Listen)
	if err != nil {
		return err
	}
	snapshotter, err := rpc.Dial(settings.Snapshotter.Listen)
	if err != nil {
		return err
	}

	group, ctx := errgroup.WithContext(ctx)
	sessions := lifecycle.New(ctx, db, nodes, credentialsv1.NewGrantServiceClient(secrets), settings.Scheduler)
	backend := &api.Backend{Store: db, Fleet: nodes, Credentials: secrets, Snapshotter: snapshotter, Sessions: sessions}
	group.Go(func() error { db.Listen(ctx); return nil })
	group.Go(func() error { backend.Sessions.Reconcile(ctx); return nil })
	group.Go(func() error { return rpc.Serve(ctx, backend.Public(options...), public) })
	group.Go(func() error { return rpc.Serve(ctx, backend.ForNodes(), private) })
	return group.Wait()
}

// bootstrap makes the key in a file valid for the first organisation.
func bootstrap(ctx context.Context, db *store.Store, path string) error {
	if path == "" {
		return nil
	}
	data, err := os.ReadFile(path)
	if err != nil {
		return fmt.Errorf("scheduler.bootstrap_key_file: %w", err)
	}
	words := strings.Fields(strings.TrimPrefix(string(data), "\ufeff"))
	if len(words) != 1 || len(words[0]) < minKeyLength {
		return fmt.Errorf("scheduler.bootstrap_key_file: %s must hold one random key of at least %d characters", path, minKeyLength)
	}
	return db.PutKey(ctx, words[0], api.FirstOrganisation)
}

// listen opens the public address, which off loopback must have TLS.
func listen(settings config.Scheduler) (net.Listener, []grpc.ServerOption, error) {
	address, err := net.ResolveTCPAddr("tcp", settings.Listen)
	if err != nil {
		return nil, nil, fmt.Errorf("scheduler.listen: %w", err)
	}
	var options []grpc.ServerOption
	if settings.TLS.CertFile != "" {
		secure, err := credentials.NewServerTLSFromFile(settings.TLS.CertFile, settings.TLS.KeyFile)
		if err != nil {
			return nil, nil, fmt.Errorf("scheduler.tls: %w", err)
		}
		options = append(options, grpc.Creds(secure))
	} else if !address.IP.IsLoopback() {
		return nil, nil, errors.New("scheduler.listen is not a loopback address, so API keys would travel in clear: set scheduler.tls")
	}
	listener, err := net.ListenTCP("tcp", address)
	return listener, options, err
}
