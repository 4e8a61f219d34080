// Package api serves the public API.
package api

import (
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/reflection"

	"github.com/coppice/coppice/internal/mtls"
	"github.com/coppice/coppice/internal/rpc"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/approvals"
	"github.com/coppice/coppice/services/scheduler/internal/erasure"
	"github.com/coppice/coppice/services/scheduler/internal/fleet"
	"github.com/coppice/coppice/services/scheduler/internal/lifecycle"
	"github.com/coppice/coppice/services/scheduler/internal/store"
	"github.com/coppice/coppice/services/scheduler/internal/trail"
)

// Backend is what the API is served from.
type Backend struct {
	Store    *store.Store
	Fleet    *fleet.Fleet
	Sessions *lifecycle.Manager
	// Approvals holds the calls that policies ask about.
	Approvals *approvals.Desk
	// Credentials serves the calls about secrets.
	Credentials *grpc.ClientConn
	// Snapshotter does the operator's work on the bucket.
	Snapshotter *grpc.ClientConn
	// Eraser removes the data of deleted organisations.
	Eraser erasure.Eraser
	// Trail writes to the audit log.
	Trail *trail.Recorder
	// RevocationTime is the credentials service's setting.
	RevocationTime time.Duration
	// AuditCommandLines records commands' arguments too.
	AuditCommandLines bool
	// Certificate is nil on one machine.
	Certificate *mtls.Certificate

	tenants recent[tenant]
	// refusals says why a key with open streams has ended, if it has.
	refusals recent[error]
	// owners has sessions' organisations.
	owners recent[string]
	// samples has the frequent calls that were recorded lately.
	samples recent[struct{}]
}

// Public returns a server of the public API.
func (b *Backend) Public(options ...grpc.ServerOption) *grpc.Server {
	b.tenants, b.refusals, b.owners = newRecent[tenant](staleAfter), newRecent[error](staleAfter), newRecent[string](ownerKept)
	b.samples = newRecent[struct{}](sampleEvery)
	server := rpc.NewServer(append(options,
		grpc.ChainUnaryInterceptor(b.identifyUnary, b.auditUnary, b.admitUnary, b.overseeUnary, announceUnary, showLossUnary),
		grpc.ChainStreamInterceptor(b.identifyStream, b.auditStream, b.admitStream, b.overseeStream, announceStream),
		// A client that has vanished would hold back the command that it reads.
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: time.Minute}),
	)...)
	coppicev1.RegisterSessionServiceServer(server, sessions{Backend: b})
	coppicev1.RegisterSnapshotServiceServer(server, snapshots{Backend: b})
	coppicev1.RegisterProcessServiceServer(server, processes{Backend: b})
	coppicev1.RegisterFileServiceServer(server, files{Backend: b})
	coppicev1.RegisterPortServiceServer(server, ports{Backend: b})
	coppicev1.RegisterTemplateServiceServer(server, templateService{Backend: b})
	coppicev1.RegisterPolicyServiceServer(server, policies{Backend: b})
	coppicev1.RegisterApprovalServiceServer(server, approvalService{Backend: b})
	coppicev1.RegisterEventServiceServer(server, events{Backend: b})
	coppicev1.RegisterNodeServiceServer(server, nodes{Backend: b})
	coppicev1.RegisterSecretServiceServer(server, credentials{Backend: b})
	coppicev1.RegisterAuditServiceServer(server, credentials{Backend: b})
	coppicev1.RegisterVaultServiceServer(server, credentials{Backend: b})
	coppicev1.RegisterEncryptionServiceServer(server, encryption{Backend: b})
	coppicev1.RegisterStorageServiceServer(server, storage{Backend: b})
	coppicev1.RegisterOrganisationServiceServer(server, organisations{Backend: b})
	coppicev1.RegisterUsageServiceServer(server, usageService{Backend: b})
	coppicev1.RegisterTeamServiceServer(server, team{Backend: b})
	coppicev1.RegisterKeyServiceServer(server, keys{Backend: b})
	checks := health.NewServer()
	for name := range server.GetServiceInfo() {
		checks.SetServingStatus(name, grpc_health_v1.HealthCheckResponse_SERVING)
	}
	grpc_health_v1.RegisterHealthServer(server, checks)
	reflection.Register(server)
	return server
}
