package nodeapi

import (
	"context"
	"slices"

	"google.golang.org/grpc"

	"github.com/coppice/coppice/internal/rpc"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	"github.com/coppice/coppice/services/scheduler/internal/policies"
)

// LocalGateway returns the server for the gateway of one machine.
func (b *Backend) LocalGateway() *grpc.Server {
	server := rpc.NewServer()
	gatewayv1.RegisterHoldServiceServer(server, holds{approvals: b.Approvals, find: b.Store.Session})
	gatewayv1.RegisterAuditLogServiceServer(server, b.AuditLog)
	gatewayv1.RegisterNoteServiceServer(server, b.Notes)
	return server
}

// remoteGateway serves a fleet's gateways, each only for the sessions on its node.
type remoteGateway struct {
	gatewayv1.UnimplementedAuditLogServiceServer
	gatewayv1.UnimplementedNoteServiceServer
	grants
}

func (b *Backend) registerRemoteGateway(server *grpc.Server) {
	gateway := remoteGateway{grants: grants{Backend: b, service: credentialsv1.NewGrantServiceClient(b.Credentials)}}
	gatewayv1.RegisterHoldServiceServer(server, holds{approvals: b.Approvals, find: b.sessionOnCallersNode})
	gatewayv1.RegisterAuditLogServiceServer(server, gateway)
	gatewayv1.RegisterNoteServiceServer(server, gateway)

	// During a rolling upgrade, gateways of the previous release call these methods as part of
	// GrantService. The messages are the same, and authorize sees the methods' current names.
	grantService := credentialsv1.GrantService_ServiceDesc
	grantService.Methods = slices.Concat(grantService.Methods, gatewayv1.NoteService_ServiceDesc.Methods,
		[]grpc.MethodDesc{{MethodName: "Audit", Handler: gatewayv1.AuditLogService_ServiceDesc.Methods[0].Handler}})
	server.RegisterService(&grantService, gateway)
}

func (g remoteGateway) AddRecords(ctx context.Context, req *gatewayv1.AddRecordsRequest) (*gatewayv1.AddRecordsResponse, error) {
	if err := g.checkHosted(ctx, req.GetOrganisation()); err != nil {
		return nil, err
	}
	return g.AuditLog.AddRecords(ctx, req)
}

func (g remoteGateway) PutNote(ctx context.Context, req *gatewayv1.PutNoteRequest) (*gatewayv1.PutNoteResponse, error) {
	session, err := g.session(ctx, req.GetSubject())
	if err != nil {
		return nil, err
	}
	req.Subject = policies.Subject(session)
	return g.Notes.PutNote(ctx, req)
}

func (g remoteGateway) GetNote(ctx context.Context, req *gatewayv1.GetNoteRequest) (*gatewayv1.GetNoteResponse, error) {
	session, err := g.session(ctx, req.GetSubject())
	if err != nil {
		return nil, err
	}
	req.Subject = policies.Subject(session)
	return g.Notes.GetNote(ctx, req)
}
