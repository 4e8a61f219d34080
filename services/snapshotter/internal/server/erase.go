package server

import (
	"cmp"
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
)

// EraseOrganisation implements SnapshotterService. Without their manifests, the
// organisation's packs are garbage, which the collector removes.
func (s *Server) EraseOrganisation(ctx context.Context, req *snapshotterv1.EraseOrganisationRequest) (*snapshotterv1.EraseOrganisationResponse, error) {
	org := req.GetOrganisation()
	if org == "" {
		return nil, status.Error(codes.InvalidArgument, "the request has no organisation")
	}
	if err := cmp.Or(checkOrganisation(org), s.buckets.Check(ctx)); err != nil {
		return nil, err
	}
	objects, owner := s.buckets.InUse(), bucket.OwnerOf(org)
	var keys []string
	for _, prefix := range []string{owner.Images(), owner.Claim("")} {
		for object, err := range objects.List(ctx, prefix) {
			if err != nil {
				return nil, err
			}
			keys = append(keys, object.GetKey())
		}
	}
	defer s.collector.Wake()
	return &snapshotterv1.EraseOrganisationResponse{}, objects.Delete(ctx, append(keys, owner.DataKey())...)
}
