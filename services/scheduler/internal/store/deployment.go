package store

import (
	"context"
	"crypto/sha256"
	"fmt"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/database"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
)

// This file holds the records that belong to no one organisation.

// Organisations lists the organisations.
func (s *Store) Organisations(ctx context.Context) ([]string, error) {
	return s.db.Members(ctx, database.GlobalKey("organisations"))
}

// PutKey lets an API key act for an organisation, which is made if it is new.
func (s *Store) PutKey(ctx context.Context, key, org string) error {
	if err := database.Try(ctx, func() error { return s.db.Redis.SAdd(ctx, database.GlobalKey("organisations"), org).Err() }); err != nil {
		return err
	}
	return s.write(ctx, database.GlobalKey("keys"), keyDigest(key), &recordv1.Key{Organisation: org})
}

// KeyOwner returns an API key's organisation, which is empty for an unknown key.
func (s *Store) KeyOwner(ctx context.Context, key string) (string, error) {
	r := &recordv1.Key{}
	_, err := s.read(ctx, database.GlobalKey("keys"), keyDigest(key), r)
	return r.GetOrganisation(), err
}

// Keys are long and random, so a plain hash protects them.
func keyDigest(key string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(key))) }

// Template finds one of the operator's templates by name.
func (s *Store) Template(ctx context.Context, name string) (*nodev1.Template, error) {
	r := &recordv1.Template{}
	found, err := s.read(ctx, database.GlobalKey("templates"), name, r)
	if err == nil && !found {
		err = status.Errorf(codes.NotFound, "no node has brought the template %q yet", name)
	}
	return r.GetTemplate(), err
}

// OfferTemplate points a name to a template, unless it points to a newer one.
func (s *Store) OfferTemplate(ctx context.Context, name string, offered *nodev1.Template) error {
	current, err := s.Template(ctx, name)
	if err != nil && status.Code(err) != codes.NotFound {
		return err
	}
	if current.GetDigest() == offered.GetDigest() || current.GetCreateTime().AsTime().After(offered.GetCreateTime().AsTime()) {
		return nil
	}
	return s.write(ctx, database.GlobalKey("templates"), name, &recordv1.Template{Template: offered})
}

// RenewLease says that a scheduler is alive, for that long.
func (s *Store) RenewLease(ctx context.Context, scheduler string, length time.Duration) error {
	return database.Try(ctx, func() error { return s.db.Redis.Set(ctx, database.GlobalKey("scheduler", scheduler), "", length).Err() })
}

// HasLease reports whether a scheduler is alive.
func (s *Store) HasLease(ctx context.Context, scheduler string) (alive bool, err error) {
	err = database.Try(ctx, func() error {
		count, err := s.db.Redis.Exists(ctx, database.GlobalKey("scheduler", scheduler)).Result()
		alive = count > 0
		return err
	})
	return alive, err
}
