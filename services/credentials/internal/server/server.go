// Package server is the credentials service's gRPC API.
package server

import (
	"context"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/rpc"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/credentials/internal/audit"
	"github.com/coppice/coppice/services/credentials/internal/authority"
	"github.com/coppice/coppice/services/credentials/internal/foreign"
	"github.com/coppice/coppice/services/credentials/internal/keys"
	"github.com/coppice/coppice/services/credentials/internal/notes"
	"github.com/coppice/coppice/services/credentials/internal/oauth"
	"github.com/coppice/coppice/services/credentials/internal/ownkeys"
	"github.com/coppice/coppice/services/credentials/internal/secrets"
	"github.com/coppice/coppice/services/credentials/internal/vaults"
)

// maxRequest fits a batch of audit records whose paths are long.
const maxRequest = 64 << 20

// backend is what the API is served from.
type backend struct {
	vaults         *vaults.Pair
	ring           *keys.Ring
	own            *ownkeys.Keeper
	secrets        *secrets.Store
	authority      authority.Keeper
	fleetAuthority authority.Keeper
	audit          *audit.Log
	notes          notes.Book
}

// Run serves until ctx ends.
func Run(ctx context.Context, settings config.Credentials, db *database.DB, pair *vaults.Pair, providers oauth.Providers,
	services *foreign.Services, archive snapshotterv1.ArchiveServiceClient,
) error {
	listener, err := rpc.Listen(settings.Listen)
	if err != nil {
		return err
	}
	log := audit.New(db, pair, archive, settings)
	own := ownkeys.New(settings, db, pair, services, log)
	wrapper := keys.NewServer(pair, own)
	ring := keys.NewRing(db, wrapper)
	b := &backend{
		vaults: pair, ring: ring, own: own, audit: log,
		secrets:        secrets.New(db, pair, ring, log, providers),
		authority:      authority.Keeper{Kind: authority.Gateway, DB: db, Vaults: pair},
		fleetAuthority: authority.Keeper{Kind: authority.Fleet, DB: db, Vaults: pair},
		notes:          notes.Book{DB: db, Ring: ring},
	}
	server := rpc.NewServer(grpc.MaxRecvMsgSize(maxRequest))
	credentialsv1.RegisterKeyServiceServer(server, dataKeys{wrapper, b})
	credentialsv1.RegisterGrantServiceServer(server, grants{backend: b})
	credentialsv1.RegisterTrailServiceServer(server, trail{backend: b})
	credentialsv1.RegisterCertificateServiceServer(server, certificates{backend: b})
	coppicev1.RegisterSecretServiceServer(server, public{backend: b})
	coppicev1.RegisterAuditServiceServer(server, public{backend: b})
	coppicev1.RegisterVaultServiceServer(server, public{backend: b})
	coppicev1.RegisterEncryptionServiceServer(server, encryption{backend: b})
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { b.secrets.Run(ctx); return nil })
	group.Go(func() error { own.Run(ctx, b.forget); return nil })
	group.Go(func() error { b.audit.Run(ctx); return nil })
	group.Go(func() error { b.audit.KeepKeyForRestart(ctx); return nil })
	group.Go(func() error { return rpc.Serve(ctx, server, listener) })
	return group.Wait()
}
