package store

import (
	"errors"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/database"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const racers = 8

// race calls attempt from several goroutines at once, and returns how many succeeded.
func race(attempt func() error, checkFailure func(error)) int {
	var group sync.WaitGroup
	var successes atomic.Int32
	for range racers {
		group.Go(func() {
			if err := attempt(); err != nil {
				checkFailure(err)
			} else {
				successes.Add(1)
			}
		})
	}
	group.Wait()
	return int(successes.Load())
}

func isConflict(t *testing.T) func(error) {
	return func(err error) { assert.ErrorIs(t, err, ErrConflict) }
}

func TestConcurrentWritersLoseNoUpdate(t *testing.T) {
	const updates = 10
	f := newFixture(t)
	id := f.put(newSession()).GetId()
	race(func() error {
		for done := 0; done < updates; {
			session := f.get(id)
			session.Record.Step++
			session.Size.Cpus++
			if err := f.tryPut(session); err == nil {
				done++
			} else if !errors.Is(err, ErrConflict) {
				return err
			}
		}
		return nil
	}, func(err error) { t.Error(err) })
	assert.EqualValues(t, racers*updates, f.get(id).Record.GetStep())
	assert.EqualValues(t, 1+racers*updates, must(f.Used(t.Context(), org, "")).GetCpus())
}

func TestAConflictAppliesNothing(t *testing.T) {
	f := newFixture(t)
	current := f.put(newSession())
	stale := f.get(current.GetId())
	f.put(current)
	before := f.keys(org)
	for name, use := range map[string]func(*Txn, *Session){"put": (*Txn).PutSession, "delete": (*Txn).DeleteSession, "require": (*Txn).RequireUnchanged} {
		assert.ErrorIs(t, f.try(func(txn *Txn) {
			txn.PutSession(newSession())
			txn.PutReceipt("request", &recordv1.Receipt{})
			use(txn, stale)
		}), ErrConflict, name)
	}
	assert.ElementsMatch(t, before, f.keys(org))
}

func TestADeletedSessionCannotBeWrittenBack(t *testing.T) {
	f := newFixture(t)
	session := f.put(newSession())
	stale := f.get(session.GetId())
	f.delete(session)
	assert.ErrorIs(t, f.tryPut(stale), ErrConflict)
}

func TestARepeatedCommitIsAppliedOnce(t *testing.T) {
	f, session := newFixture(t), newSession()
	txn := f.Begin(org)
	txn.PutSession(session)
	txn.AddEvent(session, &coppicev1.Event{SessionId: session.GetId()})
	for range 2 {
		require.NoError(t, txn.Commit(t.Context()))
	}
	assert.Len(t, must(f.Events(t.Context(), org, "", "")), 1)
	assert.EqualValues(t, 1, must(f.Used(t.Context(), org, "")).GetSessions())
}

func TestOnlyOneSessionGetsAName(t *testing.T) {
	f := newFixture(t)
	create := func() error { return f.tryPut(newSession(func(s *Session) { s.Name = "box" })) }
	assert.Equal(t, 1, race(create, isConflict(t)))
	f.delete(f.get("box"))
	assert.NoError(t, create())
}

func TestAReceiptLetsARequestRunOnce(t *testing.T) {
	f := newFixture(t)
	request := func() error {
		return f.try(func(txn *Txn) {
			session := newSession()
			txn.PutSession(session)
			txn.PutReceipt("request", &recordv1.Receipt{SessionIds: []string{session.GetId()}})
		})
	}
	assert.Equal(t, 1, race(request, isConflict(t)))
	assert.Equal(t, f.list(&coppicev1.ListSessionsRequest{}, 10), must(f.Receipt(t.Context(), org, "request")).GetSessionIds())
	assert.Positive(t, f.db.Redis.TTL(t.Context(), database.OrgKey(org, "receipt", "request")).Val())
	assert.Nil(t, must(f.Receipt(t.Context(), "other", "request")))

	f.commit(func(txn *Txn) { txn.DeleteReceipt("request") })
	assert.NoError(t, request())
}
