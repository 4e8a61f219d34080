// Package server is the credentials service's gRPC API.
package server

import (
	"context"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/internal/workqueue"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/credentials/internal/audit"
	"github.com/coppice/coppice/services/credentials/internal/authority"
	"github.com/coppice/coppice/services/credentials/internal/keys"
	"github.com/coppice/coppice/services/credentials/internal/keyservice"
	"github.com/coppice/coppice/services/credentials/internal/oauth"
	"github.com/coppice/coppice/services/credentials/internal/ownkeys"
	"github.com/coppice/coppice/services/credentials/internal/secrets"
	"github.com/coppice/coppice/services/credentials/internal/vaults"
)

// backend holds the components that the handlers share.
type backend struct {
	vaults           *vaults.Pair
	wrapper          *keys.Wrapper
	dataKeys         *keys.DataKeys
	ownKeys          *ownkeys.Manager
	secrets          *secrets.Store
	gatewayAuthority authority.Store
	fleetAuthority   authority.Store
	auditKey         *audit.KeyStore
	outbox           *audit.Outbox
}

// Run serves until ctx ends.
func Run(ctx context.Context, settings config.Credentials, db *database.DB, pair *vaults.Pair, providers oauth.Providers, connector *keyservice.Connector) error {
	watcher := workqueue.NewWatcher(db, "credential-work", keys.OrganisationsKey)
	b := &backend{
		vaults:           pair,
		auditKey:         audit.NewKeyStore(db, pair),
		gatewayAuthority: authority.Store{Kind: authority.Gateway, DB: db, Vaults: pair},
		fleetAuthority:   authority.Store{Kind: authority.Fleet, DB: db, Vaults: pair},
	}
	b.outbox = audit.NewOutbox(db, b.auditKey, watcher)
	b.ownKeys = ownkeys.New(settings, db, pair, connector, b.outbox)
	b.wrapper = keys.NewWrapper(pair, b.ownKeys)
	b.dataKeys = keys.NewDataKeys(db, b.wrapper)
	b.secrets = secrets.New(db, pair, b.dataKeys, b.outbox, providers, watcher)

	group, ctx := errgroup.WithContext(ctx)
	for address, server := range b.servers(settings) {
		listener, err := rpc.Listen(address)
		if err != nil {
			return fmt.Errorf("listen on %q: %w", address, err)
		}
		group.Go(func() error { return rpc.Serve(ctx, server, listener) })
	}
	group.Go(func() error { watcher.Run(ctx); return nil })
	group.Go(func() error { b.secrets.Run(ctx); return nil })
	group.Go(func() error { b.ownKeys.Run(ctx, b.evict); return nil })
	group.Go(func() error { b.auditKey.Run(ctx); return nil })
	return group.Wait()
}

// servers returns a gRPC server for each address. The scheduler has its own socket, if one is
// configured, so that the gateway and the snapshotter cannot get the audit key or change secrets.
func (b *backend) servers(settings config.Credentials) map[string]*grpc.Server {
	servers := map[string]*grpc.Server{settings.Listen: nil, settings.SchedulerAddress(): nil}
	for address := range servers {
		// Pings detect a scheduler that hangs, which would otherwise keep a key's lock for ever.
		server := rpc.NewServer(grpc.KeepaliveParams(keepalive.ServerParameters{Time: 10 * time.Second, Timeout: 20 * time.Second}))
		credentialsv1.RegisterKeyServiceServer(server, keyService{b.wrapper, b})
		credentialsv1.RegisterGrantServiceServer(server, grants{backend: b})
		grpc_health_v1.RegisterHealthServer(server, health.NewServer())
		servers[address] = server
	}
	server := servers[settings.SchedulerAddress()]
	credentialsv1.RegisterAuditOutboxServiceServer(server, b.outbox)
	credentialsv1.RegisterCertificateServiceServer(server, certificates{backend: b})
	credentialsv1.RegisterOwnKeyServiceServer(server, ownKeyService{backend: b})
	credentialsv1.RegisterRecordKeyServiceServer(server, recordKeys{backend: b})
	coppicev1.RegisterEncryptionServiceServer(server, encryption{backend: b})
	coppicev1.RegisterSecretServiceServer(server, public{backend: b})
	coppicev1.RegisterVaultServiceServer(server, public{backend: b})
	return servers
}

// evict drops from memory everything that was decrypted with an organisation's keys.
func (b *backend) evict(org string) {
	b.dataKeys.Evict(org)
	b.secrets.Evict(org)
}
