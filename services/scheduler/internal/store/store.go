// Package store keeps the control plane's records in Redis.
package store

import (
	"context"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/record"
)

// Store is the database.
type Store struct {
	db      *database.DB
	reports reports
}

// Open returns a store on a Redis.
func Open(settings config.Redis) (*Store, error) {
	db, err := database.Open(settings)
	return &Store{db: db}, err
}

// Close ends the connections to Redis.
func (s *Store) Close() error { return s.db.Close() }

// CheckLayout refuses the database of a newer Coppice.
func (s *Store) CheckLayout(ctx context.Context) error { return s.db.CheckLayout(ctx) }

// ControlPlane returns the id of all the services that share the database.
func (s *Store) ControlPlane(ctx context.Context) (string, error) { return s.db.ControlPlane(ctx) }

// Risks says how Redis is set to lose data.
func (s *Store) Risks(ctx context.Context) ([]string, error) { return s.db.Risks(ctx) }

// Listen passes on the notices that Until waits for, until ctx ends.
func (s *Store) Listen(ctx context.Context) { s.db.Listen(ctx, database.OrgKey("*", "changes")) }

// Until calls check now, and again whenever the session may have changed, until
// it is done or fails. An empty id stands for any session.
func (s *Store) Until(ctx context.Context, org, sessionID string, check func() (done bool, err error)) error {
	return s.db.Until(ctx, database.OrgKey(org, "changes"), sessionID, check)
}

// read decodes a hash's field into r, and reports whether it was there.
func (s *Store) read(ctx context.Context, key, name string, r record.Record) (bool, error) {
	data, err := s.db.Read(ctx, key, name, r)
	return data != "", err
}

// write encodes r into a hash's field.
func (s *Store) write(ctx context.Context, key, name string, r record.Record) error {
	data, err := record.Marshal(r)
	if err != nil {
		return err
	}
	return database.Try(ctx, func() error { return s.db.Redis.HSet(ctx, key, name, data).Err() })
}
