package store

import (
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/database"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
)

// This file has the operator's templates and the schedulers' leases, which belong to no
// organisation.

// BuiltInTemplate finds a template that the nodes provide, by name.
func (s *Store) BuiltInTemplate(ctx context.Context, name string) (*nodev1.Template, error) {
	r := &recordv1.Template{}
	found, err := s.read(ctx, database.GlobalKey("templates"), name, r)
	if err == nil && !found {
		err = status.Errorf(codes.NotFound, "no node has reported the template %q yet", name)
	}
	return r.GetTemplate(), err
}

// OfferTemplate points a name to a template, unless it points to a newer one.
func (s *Store) OfferTemplate(ctx context.Context, name string, offered *nodev1.Template) error {
	current, err := s.BuiltInTemplate(ctx, name)
	if err != nil && status.Code(err) != codes.NotFound {
		return err
	}
	if current.GetDigest() == offered.GetDigest() || current.GetCreateTime().AsTime().After(offered.GetCreateTime().AsTime()) {
		return nil
	}
	return s.db.Write(ctx, database.GlobalKey("templates"), name, &recordv1.Template{Template: offered})
}

// RenewSchedulerLease marks a scheduler as alive for a length of time.
func (s *Store) RenewSchedulerLease(ctx context.Context, scheduler string, length time.Duration) error {
	// The value tells Migrate that this scheduler can read the current layout.
	return database.Retry(ctx, func() error {
		return s.db.Redis.Set(ctx, database.GlobalKey("scheduler", scheduler), database.Layout, length).Err()
	})
}

// HasSchedulerLease reports whether a scheduler is alive.
func (s *Store) HasSchedulerLease(ctx context.Context, scheduler string) (alive bool, err error) {
	err = database.Retry(ctx, func() error {
		count, err := s.db.Redis.Exists(ctx, database.GlobalKey("scheduler", scheduler)).Result()
		alive = count > 0
		return err
	})
	return alive, err
}
