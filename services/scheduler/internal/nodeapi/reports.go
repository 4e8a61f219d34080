package nodeapi

import (
	"context"
	"net"

	"google.golang.org/grpc/peer"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/mtls"
	"github.com/coppice/coppice/internal/rpc"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
)

type reports struct {
	nodev1.UnimplementedFleetServiceServer
	*Backend
}

func (r reports) Report(ctx context.Context, req *nodev1.ReportRequest) (*nodev1.ReportResponse, error) {
	answer, err := r.Reconciler.Report(ctx, req)
	// If a shard is down, the node needs its lease sooner than it needs advice.
	if err == nil && answer.GetOwnedLease() == nil && len(answer.GetUnreachableOrganisations()) == 0 {
		answer.PoolAdvice = r.Warming.Advise(ctx, req.GetStatus())
	}
	return answer, err
}

func (r reports) ReportTicks(ctx context.Context, req *nodev1.ReportTicksRequest) (*nodev1.ReportTicksResponse, error) {
	return r.Reconciler.ReportTicks(ctx, req), nil
}

func (r reports) Tick(ctx context.Context, req *nodev1.TickRequest) (*nodev1.TickResponse, error) {
	taken, err := r.Sessions.Tick(ctx, req)
	return &nodev1.TickResponse{Taken: taken}, err
}

func (r reports) ReportUsage(ctx context.Context, req *nodev1.ReportUsageRequest) (*nodev1.ReportUsageResponse, error) {
	return &nodev1.ReportUsageResponse{}, r.Usage.Count(ctx, req.GetNode(), req.GetReadings())
}

type remoteReports struct{ reports }

func (r remoteReports) Report(ctx context.Context, req *nodev1.ReportRequest) (*nodev1.ReportResponse, error) {
	reported, id := req.GetStatus(), mtls.Caller(ctx).Node
	if confirmed, err := r.checkReportEnrolment(ctx, mtls.Caller(ctx)); err != nil {
		return nil, err
	} else if !confirmed {
		req.Templates = nil
	}
	if err := requireAccess(ctx, reported.GetNode().GetId() == id, nil, "another node's id: set node.id to the id that it joined with"); err != nil {
		return nil, err
	}
	if r.Fleet.NeedsChallenge(id, req.GetChallenge().AsTime()) {
		return &nodev1.ReportResponse{Challenge: timestamppb.Now()}, nil
	}
	if host, port, _ := net.SplitHostPort(reported.GetAddress()); host == "" || net.ParseIP(host).IsUnspecified() {
		from, _ := peer.FromContext(ctx)
		host, _, _ = net.SplitHostPort(from.Addr.String())
		reported.Address = net.JoinHostPort(host, port)
	}
	// If the node uses other storage, no other node could restore the sessions that it suspends.
	if own := r.storageID.Load(); reported.GetStorageId() != "" && (own == nil || *own != reported.GetStorageId()) {
		reported.Node.Problem, req.Templates = rpc.WrongStorage, nil
		if own == nil {
			reported.Node.Problem = "the control host's storage does not work: see its scheduler's log"
		}
	}
	lockedOut := r.Fleet.LockedOut()
	if lockedOut {
		reported.Node.Problem = rpc.ForeignStorage
	}
	answer, err := r.reports.Report(ctx, req)
	if err == nil {
		if lockedOut {
			// The storage's new owner may be running the same sessions.
			answer.Owned = nil
		}
		described, _ := r.Fleet.Get(id)
		answer.RejectionReason = described.GetProblem()
	}
	return answer, err
}

func (r remoteReports) ReportTicks(ctx context.Context, req *nodev1.ReportTicksRequest) (*nodev1.ReportTicksResponse, error) {
	req.Node = mtls.Caller(ctx).Node
	return r.reports.ReportTicks(ctx, req)
}

func (r remoteReports) Tick(ctx context.Context, req *nodev1.TickRequest) (*nodev1.TickResponse, error) {
	if _, err := r.sessionOnCallersNode(ctx, req.GetRef().GetOrganisation(), req.GetRef().GetSessionId()); err != nil {
		return nil, err
	}
	return r.reports.Tick(ctx, req)
}

func (r remoteReports) ReportUsage(ctx context.Context, req *nodev1.ReportUsageRequest) (*nodev1.ReportUsageResponse, error) {
	req.Node = mtls.Caller(ctx).Node
	return r.reports.ReportUsage(ctx, req)
}
