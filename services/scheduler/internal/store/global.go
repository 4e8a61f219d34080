package store

import (
	"cmp"
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/arch"
	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/templatename"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
)

// This file has the operator's templates and the schedulers' leases, which belong to no
// organisation.

// The field "base" has the built-in template of the first architecture that a node offered, and
// "base:ARCHITECTURE" that of each other.
var builtInKey = database.GlobalKey("templates")

// BuiltInTemplate finds the template that nodes of an architecture provide. Without one, it takes
// DefaultArchitecture, or else the first that was offered.
func (s *Store) BuiltInTemplate(ctx context.Context, architecture string) (*nodev1.Template, error) {
	_, found, err := s.findBuiltIn(ctx, cmp.Or(architecture, s.DefaultArchitecture))
	return found, err
}

// findBuiltIn also returns the template's field, or the one that it is to be stored in.
func (s *Store) findBuiltIn(ctx context.Context, architecture string) (field string, _ *nodev1.Template, _ error) {
	field, r := templatename.Base, &recordv1.Template{}
	found, err := s.read(ctx, builtInKey, field, r)
	if found && architecture != "" && architecture != arch.Of(r.GetTemplate().GetArchitecture()) {
		field, r = templatename.BaseFor(architecture), &recordv1.Template{}
		found, err = s.read(ctx, builtInKey, field, r)
	}
	if err == nil && !found {
		err = status.Errorf(codes.NotFound, "no node has reported the template %q yet", field)
	}
	return field, r.GetTemplate(), err
}

// OfferBuiltIn makes a template the built-in one of its architecture, unless that is newer.
func (s *Store) OfferBuiltIn(ctx context.Context, offered *nodev1.Template) error {
	field, current, err := s.findBuiltIn(ctx, arch.Of(offered.GetArchitecture()))
	if status.Code(err) == codes.NotFound {
		// If a node of another architecture takes the field first, the next report offers this one again.
		return s.db.GetOrCreate(ctx, builtInKey, field, &recordv1.Template{Template: offered})
	}
	if err != nil || current.GetDigest() == offered.GetDigest() || current.GetCreateTime().AsTime().After(offered.GetCreateTime().AsTime()) {
		return err
	}
	return s.db.Write(ctx, builtInKey, field, &recordv1.Template{Template: offered})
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
