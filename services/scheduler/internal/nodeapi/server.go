// Package nodeapi serves the calls that the services on a node's host make to the control plane.
// In a fleet, each service is identified by its certificate, and may access only what its node
// needs.
package nodeapi

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/mtls"
	"github.com/coppice/coppice/internal/rpc"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	"github.com/coppice/coppice/services/scheduler/internal/approvals"
	"github.com/coppice/coppice/services/scheduler/internal/core"
	"github.com/coppice/coppice/services/scheduler/internal/fleet"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
	"github.com/coppice/coppice/services/scheduler/internal/usage"
)

// allowedRoles says which roles may make each call. Any other call is refused.
var allowedRoles = map[string][]mtls.Role{
	nodev1.MemberService_Renew_FullMethodName:              mtls.NodeRoles,
	nodev1.FleetService_Report_FullMethodName:              {mtls.Node},
	gatewayv1.HoldService_Hold_FullMethodName:              {mtls.Gateway},
	nodev1.FleetService_ReportUsage_FullMethodName:         {mtls.Node},
	nodev1.FleetService_ReportTicks_FullMethodName:         {mtls.Node},
	nodev1.FleetService_Tick_FullMethodName:                {mtls.Snapshotter},
	credentialsv1.KeyService_WrapKey_FullMethodName:        {mtls.Snapshotter},
	credentialsv1.KeyService_UnwrapKey_FullMethodName:      {mtls.Snapshotter},
	credentialsv1.GrantService_GetAuthority_FullMethodName: {mtls.Node, mtls.Gateway},
	credentialsv1.GrantService_WatchGrants_FullMethodName:  {mtls.Gateway},
	credentialsv1.GrantService_UseSecret_FullMethodName:    {mtls.Gateway},
	gatewayv1.AuditLogService_AddRecords_FullMethodName:    {mtls.Gateway},
	gatewayv1.NoteService_PutNote_FullMethodName:           {mtls.Gateway},
	gatewayv1.NoteService_GetNote_FullMethodName:           {mtls.Gateway},
}

// Backend holds what the handlers depend on.
type Backend struct {
	Store *store.Store
	Fleet *fleet.Fleet
	*core.Core
	Approvals   *approvals.Service
	Credentials *grpc.ClientConn
	AuditLog    gatewayv1.AuditLogServiceServer
	Notes       gatewayv1.NoteServiceServer
	Issuer      Issuer
	Usage       usage.Tracker

	// storageID identifies the storage that this scheduler's host uses, once that is known.
	storageID atomic.Pointer[string]
	// acceptedReports maps a node's id to its last acceptedReport.
	acceptedReports sync.Map
}

// RegisterLocal adds the service for the node of one machine to a server.
func (b *Backend) RegisterLocal(server *grpc.Server) {
	nodev1.RegisterFleetServiceServer(server, reports{Backend: b})
}

// Remote returns the server for a fleet's nodes.
func (b *Backend) Remote(certificate *mtls.Certificate) *grpc.Server {
	server := rpc.NewServer(certificate.ServeOptionalCertificate(),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: time.Minute}),
		grpc.UnaryInterceptor(func(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
			if err := b.authorize(ctx, info.FullMethod); err != nil {
				return nil, err
			}
			return handler(ctx, req)
		}),
		grpc.StreamInterceptor(func(service any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
			if err := b.authorize(stream.Context(), info.FullMethod); err != nil {
				return err
			}
			return handler(service, stream)
		}))
	nodev1.RegisterMemberServiceServer(server, members{Backend: b})
	nodev1.RegisterFleetServiceServer(server, remoteReports{reports{Backend: b}})
	b.registerRemoteGateway(server)
	credentialsv1.RegisterKeyServiceServer(server, keys{Backend: b, service: credentialsv1.NewKeyServiceClient(b.Credentials)})
	return server
}

func (b *Backend) authorize(ctx context.Context, method string) error {
	if method == nodev1.MemberService_Join_FullMethodName {
		return nil
	}
	caller := mtls.Caller(ctx)
	if !slices.Contains(allowedRoles[method], caller.Role) {
		return status.Errorf(codes.PermissionDenied, "%s may not be called with the role %q", method, caller.Role)
	}
	if method == nodev1.FleetService_Report_FullMethodName {
		return nil // Report checks the enrolment itself, more leniently.
	}
	return b.checkEnrolment(ctx, caller)
}

// requireAccess returns err, or PermissionDenied if access is not allowed.
func requireAccess(ctx context.Context, allowed bool, err error, what string) error {
	if err == nil && !allowed {
		return status.Errorf(codes.PermissionDenied, "node %s may not use %.200s", mtls.Caller(ctx).Node, what)
	}
	return err
}

// sessionOnCallersNode returns a session if the caller's node may run it.
func (b *Backend) sessionOnCallersNode(ctx context.Context, org, id string) (*store.Session, error) {
	found, err := b.Store.Sessions(ctx, org, []string{id})
	return found[id], requireAccess(ctx, found[id] != nil && state.Owns(mtls.Caller(ctx).Node, found[id]), err, "session "+id)
}
