// Package api serves the public gRPC API.
//
// Every call passes through the interceptor, which applies packages auth, admission and audit.
// Its handler then hands it to the package that does the work.
package api

import (
	"context"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/reflection"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/mtls"
	"github.com/coppice/coppice/internal/rpc"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/admission"
	"github.com/coppice/coppice/services/scheduler/internal/approvals"
	"github.com/coppice/coppice/services/scheduler/internal/audit"
	"github.com/coppice/coppice/services/scheduler/internal/auditlog"
	"github.com/coppice/coppice/services/scheduler/internal/auth"
	"github.com/coppice/coppice/services/scheduler/internal/core"
	"github.com/coppice/coppice/services/scheduler/internal/erasure"
	"github.com/coppice/coppice/services/scheduler/internal/fleet"
	"github.com/coppice/coppice/services/scheduler/internal/guestproxy"
	"github.com/coppice/coppice/services/scheduler/internal/idempotency"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// streamWorkers are goroutines that keep their stacks from one call to the next. Growing a new one
// takes a sixth of a command's time here. Calls beyond them get new goroutines.
const streamWorkers = 8

// Backend holds what the handlers need.
type Backend struct {
	Store *store.Store
	Fleet *fleet.Fleet
	*core.Core
	// Approvals keeps the requests that wait for approval.
	Approvals *approvals.Service
	// Credentials serves the calls about secrets.
	Credentials *grpc.ClientConn
	// Snapshotter serves the operator's calls about storage.
	Snapshotter *grpc.ClientConn
	// Eraser removes the data of deleted organisations.
	Eraser erasure.Eraser
	// AuditLog is the stored log, and AuditRecorder writes the records of calls to it.
	AuditLog      *auditlog.Log
	AuditRecorder audit.Log
	// AuditCommandLines adds commands' arguments to their audit records.
	AuditCommandLines bool
	// Certificate is nil on one machine.
	Certificate *mtls.Certificate

	auth   *auth.Checker
	guests *guestproxy.Proxy
}

// NewServer returns a server of the public API.
func NewServer(b *Backend, options ...grpc.ServerOption) *grpc.Server {
	b.auth = auth.NewChecker(b.Store, b.Store.Keys)
	b.guests = &guestproxy.Proxy{Store: b.Store, Fleet: b.Fleet, Sessions: b.Sessions, Snapshots: b.Snapshots}
	intercept := &interceptor{
		store:   b.Store,
		auth:    b.auth,
		auditor: audit.NewAuditor(b.AuditRecorder, b.approvalStore(), b.AuditCommandLines),
		admission: &admission.Controller{
			Store:         b.Store,
			Policies:      b.Store.Policies,
			AwaitApproval: b.Approvals.Await,
			CheckKey:      b.auth.CheckKeyID,
			IsRepeat: func(ctx context.Context, org string, req proto.Message) bool {
				return idempotency.IsRepeat(ctx, b.Store, org, req)
			},
			RecordActor: b.Sessions.RecordActor,
			Template: func(ctx context.Context, org, name string) (*coppicev1.Template, error) {
				return b.Templates.Get(ctx, org, name, true)
			},
		},
	}
	server := rpc.NewServer(append(options,
		grpc.NumStreamWorkers(streamWorkers),
		grpc.ChainUnaryInterceptor(intercept.unary),
		grpc.ChainStreamInterceptor(intercept.stream),
		// Pings find a client that has vanished, which would block the command whose output it reads.
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: time.Minute}),
	)...)
	coppicev1.RegisterSessionServiceServer(server, sessionService{Backend: b})
	coppicev1.RegisterSnapshotServiceServer(server, snapshotService{Backend: b})
	coppicev1.RegisterProcessServiceServer(server, processService{Backend: b})
	coppicev1.RegisterFileServiceServer(server, fileService{Backend: b})
	coppicev1.RegisterPortServiceServer(server, portService{Backend: b})
	coppicev1.RegisterTemplateServiceServer(server, templateService{Backend: b})
	coppicev1.RegisterPolicyServiceServer(server, policyService{Backend: b})
	coppicev1.RegisterApprovalServiceServer(server, approvalService{Backend: b})
	coppicev1.RegisterEventServiceServer(server, eventService{Backend: b})
	coppicev1.RegisterNodeServiceServer(server, nodeService{Backend: b})
	coppicev1.RegisterSecretServiceServer(server, credentialsProxy{Backend: b})
	coppicev1.RegisterAuditServiceServer(server, auditService{Backend: b})
	coppicev1.RegisterVaultServiceServer(server, credentialsProxy{Backend: b})
	coppicev1.RegisterEncryptionServiceServer(server, encryptionService{Backend: b})
	coppicev1.RegisterStorageServiceServer(server, storageService{Backend: b})
	coppicev1.RegisterOrganisationServiceServer(server, organisationService{Backend: b})
	coppicev1.RegisterUsageServiceServer(server, usageService{Backend: b})
	coppicev1.RegisterTeamServiceServer(server, teamService{Backend: b})
	coppicev1.RegisterKeyServiceServer(server, keyService{Backend: b})
	checks := health.NewServer()
	for name := range server.GetServiceInfo() {
		checks.SetServingStatus(name, grpc_health_v1.HealthCheckResponse_SERVING)
	}
	grpc_health_v1.RegisterHealthServer(server, checks)
	reflection.Register(server)
	return server
}
