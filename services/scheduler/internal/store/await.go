package store

import (
	"context"
	"errors"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
)

// Idle reports whether the session has no operation under way.
func (s *Session) Idle() bool { return s.Record.GetOperation() == nil }

// Passed reports whether a time is set and has come.
func Passed(planned *timestamppb.Timestamp) bool { return !TimeOrNever(planned).After(time.Now()) }

// AwaitSession waits until ready is true of a session, and returns it.
func (s *Store) AwaitSession(ctx context.Context, org, idOrName string, ready func(*Session) bool) (*Session, error) {
	session, err := s.Session(ctx, org, idOrName)
	if err != nil || ready(session) {
		return session, err
	}
	id := session.GetId()
	err = s.Until(ctx, org, id, func() (bool, error) {
		session, err = s.Session(ctx, org, id)
		return err == nil && ready(session), err
	})
	return session, err
}

// UpdateSession waits until a session is idle, and writes it together with whatever change adds
// to the transaction. After a conflict, change is called again.
func (s *Store) UpdateSession(ctx context.Context, org, id string, change func(*Txn, *Session) error) (*Session, error) {
	for {
		session, err := s.AwaitSession(ctx, org, id, (*Session).Idle)
		if err != nil {
			return nil, err
		}
		txn := s.Begin(org)
		if err := change(txn, session); err != nil {
			return nil, err
		}
		txn.PutSession(session)
		if err := txn.Commit(ctx); !errors.Is(err, ErrConflict) {
			return session, err
		}
	}
}

// TryPutSession commits the transaction with the session, and reports whether it did. A conflict
// is no error: this is for background work, whose next pass reads the newer record.
func (t *Txn) TryPutSession(ctx context.Context, session *Session) (bool, error) {
	t.PutSession(session)
	err := t.Commit(ctx)
	if errors.Is(err, ErrConflict) {
		return false, nil
	}
	return err == nil, err
}

// DueSessions reads the sessions that have something scheduled before a time.
func (s *Store) DueSessions(ctx context.Context, org string, before time.Time) (map[string]*Session, error) {
	due, err := s.DueSessionIDs(ctx, org, before)
	if err != nil {
		return nil, err
	}
	return s.Sessions(ctx, org, due)
}

// SnapshotIfExists returns nil for an empty id, and for a snapshot that has been deleted.
func (s *Store) SnapshotIfExists(ctx context.Context, session *Session, id string) (*recordv1.Snapshot, error) {
	if id == "" {
		return nil, nil
	}
	snapshot, err := s.Snapshot(ctx, session, id)
	if status.Code(err) == codes.NotFound {
		return nil, nil
	}
	return snapshot, err
}

// Head returns the newest snapshot that the session's current state descends from, or nil.
func (s *Store) Head(ctx context.Context, session *Session) (*recordv1.Snapshot, error) {
	return s.SnapshotIfExists(ctx, session, session.GetHeadSnapshotId())
}
