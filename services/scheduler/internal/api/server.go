// Package api serves the public API, and the one that nodes report to.
package api

import (
	"cmp"
	"context"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/reflection"

	"github.com/coppice/coppice/internal/rpc"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/fleet"
	"github.com/coppice/coppice/services/scheduler/internal/lifecycle"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

const (
	defaultPageSize = 100
	maxPageSize     = 1000
)

// Backend is what the API is served from.
type Backend struct {
	Store    *store.Store
	Fleet    *fleet.Fleet
	Sessions *lifecycle.Manager
	// Credentials serves the calls about secrets.
	Credentials *grpc.ClientConn
	// Snapshotter rewraps the bucket's keys when the vault changes.
	Snapshotter *grpc.ClientConn
}

// Public returns a server of the public API.
func (b *Backend) Public(options ...grpc.ServerOption) *grpc.Server {
	server := rpc.NewServer(append(options,
		grpc.UnaryInterceptor(b.admitUnary),
		grpc.StreamInterceptor(b.admitStream),
		// A client that has vanished would hold back the command that it reads.
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: time.Minute}),
	)...)
	coppicev1.RegisterSessionServiceServer(server, sessions{Backend: b})
	coppicev1.RegisterSnapshotServiceServer(server, snapshots{Backend: b})
	coppicev1.RegisterProcessServiceServer(server, processes{Backend: b})
	coppicev1.RegisterFileServiceServer(server, files{Backend: b})
	coppicev1.RegisterPolicyServiceServer(server, policies{Backend: b})
	coppicev1.RegisterEventServiceServer(server, events{Backend: b})
	coppicev1.RegisterNodeServiceServer(server, nodes{Backend: b})
	coppicev1.RegisterSecretServiceServer(server, credentials{Backend: b})
	coppicev1.RegisterAuditServiceServer(server, credentials{Backend: b})
	coppicev1.RegisterVaultServiceServer(server, credentials{Backend: b})
	checks := health.NewServer()
	for name := range server.GetServiceInfo() {
		checks.SetServingStatus(name, grpc_health_v1.HealthCheckResponse_SERVING)
	}
	grpc_health_v1.RegisterHealthServer(server, checks)
	reflection.Register(server)
	return server
}

// ForNodes returns a server for nodes' reports.
func (b *Backend) ForNodes() *grpc.Server {
	server := rpc.NewServer()
	nodev1.RegisterFleetServiceServer(server, reports{Backend: b})
	return server
}

type reports struct {
	nodev1.UnimplementedFleetServiceServer
	*Backend
}

func (r reports) Report(ctx context.Context, req *nodev1.ReportRequest) (*nodev1.ReportResponse, error) {
	return &nodev1.ReportResponse{}, r.Sessions.Report(ctx, req)
}

func (r reports) Tick(ctx context.Context, req *nodev1.TickRequest) (*nodev1.TickResponse, error) {
	taken, err := r.Sessions.Tick(ctx, req)
	return &nodev1.TickResponse{Taken: taken}, err
}

type nodes struct {
	coppicev1.UnimplementedNodeServiceServer
	*Backend
}

func (n nodes) ListNodes(_ context.Context, req *coppicev1.ListNodesRequest) (*coppicev1.ListNodesResponse, error) {
	list := slices.DeleteFunc(n.Fleet.List(), func(node *coppicev1.Node) bool { return node.GetId() <= req.GetPageToken() })
	if size := pageSize(req); len(list) > size {
		return &coppicev1.ListNodesResponse{Nodes: list[:size], NextPageToken: list[size-1].GetId()}, nil
	}
	return &coppicev1.ListNodesResponse{Nodes: list}, nil
}

func pageSize(req interface{ GetPageSize() uint32 }) int {
	return int(min(cmp.Or(req.GetPageSize(), defaultPageSize), maxPageSize))
}
