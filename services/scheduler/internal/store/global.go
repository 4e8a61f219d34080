package store

import (
	"cmp"
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/arch"
	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/record"
	"github.com/coppice/coppice/internal/templatename"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
)

// This file has the operator's templates and the schedulers' leases, which belong to no
// organisation.

var builtInKey = database.GlobalKey("templates")

// builtIns holds the templates that nodes provide, by their fields in Redis. "base" has that of the
// first architecture that a node offered, and "base:ARCHITECTURE" that of each other.
type builtIns map[string]*nodev1.Template

func (s *Store) readBuiltIns(ctx context.Context) (builtIns, error) {
	fields := []string{templatename.Base, templatename.BaseFor(arch.AMD64), templatename.BaseFor(arch.ARM64)}
	values, err := s.db.Fields(ctx, builtInKey, fields...)
	if err != nil {
		return nil, err
	}
	all := builtIns{}
	for i, value := range values {
		if value == "" {
			continue
		}
		r := &recordv1.Template{}
		if err := record.Unmarshal([]byte(value), r); err != nil {
			return nil, err
		}
		all[fields[i]] = r.GetTemplate()
	}
	return all, nil
}

// field is where an architecture's template is stored, or is to be.
func (b builtIns) field(architecture string) string {
	if first := b[templatename.Base]; first != nil && architecture != "" && architecture != arch.Of(first.GetArchitecture()) {
		return templatename.BaseFor(architecture)
	}
	return templatename.Base
}

// pickBuiltIn returns an architecture's template. Without an architecture, it takes
// DefaultArchitecture, or else the first that was offered.
func (s *Store) pickBuiltIn(all builtIns, architecture string) (*nodev1.Template, error) {
	field := all.field(cmp.Or(architecture, s.DefaultArchitecture))
	if all[field] == nil {
		return nil, status.Errorf(codes.NotFound, "no node has reported the template %q yet", field)
	}
	return all[field], nil
}

// BuiltInTemplate finds the template that nodes of an architecture provide, or the default one.
func (s *Store) BuiltInTemplate(ctx context.Context, architecture string) (*nodev1.Template, error) {
	all, err := s.readBuiltIns(ctx)
	if err != nil {
		return nil, err
	}
	return s.pickBuiltIn(all, architecture)
}

// OfferBuiltIn makes a template the built-in one of its architecture, unless that is newer.
func (s *Store) OfferBuiltIn(ctx context.Context, offered *nodev1.Template) error {
	all, err := s.readBuiltIns(ctx)
	if err != nil {
		return err
	}
	field := all.field(arch.Of(offered.GetArchitecture()))
	current := all[field]
	if current == nil {
		// If a node of another architecture takes the field first, the next report offers this one again.
		return s.db.GetOrCreate(ctx, builtInKey, field, &recordv1.Template{Template: offered})
	}
	if current.GetDigest() == offered.GetDigest() || current.GetCreateTime().AsTime().After(offered.GetCreateTime().AsTime()) {
		return nil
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
