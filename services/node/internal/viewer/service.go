package viewer

import (
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/ids"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
)

var readingMethods = []string{
	guestv1.WorkService_StatFile_FullMethodName,
	guestv1.WorkService_ListDirectory_FullMethodName,
	guestv1.WorkService_OpenDownload_FullMethodName,
	guestv1.WorkService_ReadOutput_FullMethodName,
	guestv1.WorkService_CloseTransfer_FullMethodName,
	guestv1.WorkService_WalkFiles_FullMethodName,
	guestv1.WorkService_DigestFiles_FullMethodName,
}

// AllowsMethod reports whether a method of the guest may be called on a viewer.
func AllowsMethod(method string) bool { return slices.Contains(readingMethods, method) }

// Service implements nodev1.ViewServiceServer.
type Service struct {
	nodev1.UnimplementedViewServiceServer
	Viewers *Viewers
}

// HoldViewers implements nodev1.ViewServiceServer.
func (s Service) HoldViewers(req *nodev1.HoldViewersRequest, stream grpc.ServerStreamingServer[nodev1.HoldViewersResponse]) error {
	ctx, snapshots := stream.Context(), req.GetSnapshots()
	if len(snapshots) < 1 || len(snapshots) > 2 || slices.ContainsFunc(snapshots, func(one *nodev1.SnapshotRef) bool {
		return one.GetOrganisation() != snapshots[0].GetOrganisation() || !ids.Session.Is(one.GetSessionId()) ||
			!ids.Snapshot.Is(one.GetSnapshotId()) && !ids.DiskCopy.Is(one.GetSnapshotId())
	}) {
		return status.Error(codes.InvalidArgument, "name one or two snapshots of one organisation, by their ids")
	}
	if err := s.Viewers.Hold(ctx, req); err != nil {
		return err
	}
	if err := stream.Send(&nodev1.HoldViewersResponse{}); err != nil {
		return err
	}
	<-ctx.Done()
	return nil
}
