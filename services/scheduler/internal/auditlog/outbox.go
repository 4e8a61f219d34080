package auditlog

import (
	"cmp"
	"context"
	"crypto/rand"
	"time"

	"github.com/coppice/coppice/internal/database"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// The credentials service writes the records of its changes to an outbox, from which
// schedulers collect them. The transaction that appends a record also stores the record's id as
// the organisation's cursor, and the outbox deletes a record only when it is given that id.
// Each record is therefore appended exactly once, whichever service is killed.

const (
	cursorField = "id"
	// collectTimeout limits how long a call waits for the outbox. Run collects what is left.
	collectTimeout = 2 * time.Second
)

func cursorKey(org string) string { return database.OrgKey(org, "audit-cursor") }

// WithOutbox runs a change that the credentials service records, and then appends that record.
// It does not run the change if the log cannot take a record from this caller.
func (l *Log) WithOutbox(ctx context.Context, org string, caller *coppicev1.Caller, change func() error) error {
	if _, err := l.keys.root(ctx); err != nil {
		return err
	}
	s, err := l.state(ctx, org)
	if err != nil {
		return err
	}
	if !l.hasRoom(s, share(&coppicev1.AuditRecord{Caller: caller}, required)) {
		return errFull(s)
	}
	defer l.tryCollect(ctx, org)
	return change()
}

// tryCollect lets a caller see the records of changes that were just made.
func (l *Log) tryCollect(ctx context.Context, org string) {
	ctx, cancel := context.WithTimeout(ctx, collectTimeout)
	defer cancel()
	_ = l.collect(ctx, org)
}

// collect moves all records from an organisation's outbox to its log.
func (l *Log) collect(ctx context.Context, org string) error {
	local := l.orgState(org)
	if err := local.collecting.acquire(ctx); err != nil {
		return err
	}
	defer local.collecting.release()
	for {
		if moved, err := retryOnConflict(func() (bool, error) { return l.collectOne(ctx, org) }); !moved || err != nil {
			return err
		}
	}
}

func (l *Log) collectOne(ctx context.Context, org string) (moved bool, _ error) {
	cursor, err := l.db.Field(ctx, cursorKey(org), cursorField)
	if err != nil {
		return false, err
	}
	next, err := l.outbox.ReadOutbox(ctx, &credentialsv1.ReadOutboxRequest{Organisation: org, AcknowledgedId: cursor})
	if err != nil || next.GetRecord() == nil {
		return false, err
	}
	txn := l.db.Begin(org, rand.Text())
	txn.Guard(cursorKey(org), cursorField, cursor)
	txn.Do("HSET", cursorKey(org), cursorField, next.GetId())
	_, err = l.commit(ctx, org, txn, reserved, next.GetRecord())
	return true, err
}

func (l *Log) collectAll(ctx context.Context) error {
	response, err := l.outbox.ListOutboxes(ctx, &credentialsv1.ListOutboxesRequest{})
	return cmp.Or(err, forEach(ctx, response.GetOrganisations(), l.collect))
}
