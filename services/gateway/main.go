// The gateway carries all traffic that leaves a host's sandboxes. It checks each session's policy first,
// and injects secrets.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"log/slog"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/daemon"
	"github.com/coppice/coppice/internal/mtls"
	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/internal/upstream"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	"github.com/coppice/coppice/services/gateway/internal/audit"
	"github.com/coppice/coppice/services/gateway/internal/authority"
	"github.com/coppice/coppice/services/gateway/internal/inject"
	"github.com/coppice/coppice/services/gateway/internal/sandbox"
)

func main() {
	daemon.Main("gateway", run)
}

func run(ctx context.Context, settings config.Config) error {
	// net/http logs bytes from guests and upstream hosts, which may be secret.
	log.SetOutput(io.Discard)

	gateway := settings.Gateway
	dialer, err := upstream.NewDialer(gateway)
	if err != nil {
		return err
	}
	plane, err := mtls.Connect(ctx, settings)
	if err != nil {
		return err
	}
	handovers, err := rpc.Listen(gateway.WireListen)
	if err != nil {
		return fmt.Errorf("gateway.wire_listen: %w", err)
	}
	defer handovers.Close()
	listener, err := rpc.Listen(gateway.Listen)
	if err != nil {
		return fmt.Errorf("gateway.listen: %w", err)
	}

	scheduler := plane.Scheduler
	if !settings.Fleet.Joined() {
		if scheduler, err = rpc.Dial(settings.Scheduler.ApprovalListen); err != nil {
			return err
		}
	}
	grants := credentialsv1.NewGrantServiceClient(plane.Credentials)
	records := audit.Start(gatewayv1.NewAuditLogServiceClient(scheduler))
	defer records.Close()
	sandboxes := sandbox.NewServer(sandbox.Shared{
		Clients: inject.Clients{Grants: grants, Notes: gatewayv1.NewNoteServiceClient(scheduler)},
		Audit:   records, Authority: authority.New(grants), Dialer: dialer, Holds: gatewayv1.NewHoldServiceClient(scheduler),
		MaxConnections: gateway.MaxConnections, MaxBandwidth: uint64(gateway.MaxBandwidth),
	})
	server := rpc.NewServer()
	gatewayv1.RegisterGatewayServiceServer(server, sandboxes)
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())

	slog.Info("started")
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return sandboxes.ServeHandovers(ctx, handovers) })
	group.Go(func() error { return rpc.Serve(ctx, server, listener) })
	return group.Wait()
}
