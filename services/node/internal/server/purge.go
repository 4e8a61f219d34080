package server

import (
	"context"
	"errors"

	"golang.org/x/sync/errgroup"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
)

// Purge implements nodev1.SandboxServiceServer. It does all that it can before it fails.
func (s *Server) Purge(ctx context.Context, req *nodev1.PurgeRequest) (*nodev1.PurgeResponse, error) {
	org := req.GetOrganisation()
	var group errgroup.Group
	group.Go(func() error {
		_, err := s.images.Snapshotter.Abandon(ctx, &snapshotterv1.AbandonRequest{Organisation: org})
		return err
	})
	group.Go(func() error { return s.viewers.End(ctx, org) })
	var sandboxes errgroup.Group
	for _, ref := range s.roster.of(org) {
		sandboxes.Go(func() error {
			_, err := s.DestroySandbox(ctx, &nodev1.DestroySandboxRequest{Ref: ref})
			return err
		})
	}
	// A sandbox may be writing a snapshot until it has ended.
	err := errors.Join(sandboxes.Wait(), s.images.Purge(ctx, req.GetSessionIds()))
	return &nodev1.PurgeResponse{}, errors.Join(err, group.Wait())
}
