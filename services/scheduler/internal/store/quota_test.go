package store

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func (f fixture) setQuota(quota *coppicev1.Resources) {
	f.commit(func(txn *Txn) {
		txn.PutOrganisation(nil, &recordv1.Organisation{Organisation: &coppicev1.Organisation{Name: org, Quota: quota}})
	})
}

func creating(s *Session) {
	s.Record.Operation = &recordv1.Operation{Kind: recordv1.OperationKind_OPERATION_KIND_CREATE}
}

func TestConcurrentCreatesCannotExceedAQuota(t *testing.T) {
	f := newFixture(t)
	f.setQuota(&coppicev1.Resources{Sessions: 3})
	assert.Equal(t, 3, race(func() error { return f.tryPut(newSession(creating)) }, func(err error) {
		assert.Equal(t, codes.ResourceExhausted, status.Code(err))
		assert.ErrorContains(t, err, "the organisation's quota of sessions, which is 3")
	}))
	for _, id := range f.list(&coppicev1.ListSessionsRequest{}, 10) {
		f.delete(f.get(id))
	}
	assert.NotContains(t, f.keys(org), "used")
}

func TestAQuotaRefusesARestoreButNotARecovery(t *testing.T) {
	f := newFixture(t)
	f.setQuota(&coppicev1.Resources{MemoryBytes: 100})
	id := f.put(newSession(func(s *Session) { s.State = suspended })).GetId()
	f.put(newSession(creating))
	wake := func(kind recordv1.OperationKind) error {
		session := f.get(id)
		session.State, session.Record.Operation = coppicev1.SessionState_SESSION_STATE_RESTORING, &recordv1.Operation{Kind: kind}
		return f.tryPut(session)
	}
	assert.ErrorContains(t, wake(recordv1.OperationKind_OPERATION_KIND_RESTORE), "suspend a session")
	require.NoError(t, wake(recordv1.OperationKind_OPERATION_KIND_RECOVER))
	assert.EqualValues(t, 200, must(f.Used(t.Context(), org, "")).GetMemoryBytes())
}

func TestAResizeCountsTheLargerSizeUntilItEnds(t *testing.T) {
	f := newFixture(t)
	session := f.put(newSession())
	session.Record.Operation = &recordv1.Operation{Start: &recordv1.Start{Size: &coppicev1.Size{Cpus: 4, MemoryBytes: 50}}}
	cpusAndMemory := func() [2]uint64 {
		f.put(session)
		used := must(f.Used(t.Context(), org, ""))
		return [2]uint64{used.GetCpus(), used.GetMemoryBytes()}
	}
	assert.Equal(t, [2]uint64{4, 100}, cpusAndMemory())
	session.Record.Operation = nil
	assert.Equal(t, [2]uint64{1, 100}, cpusAndMemory())
}

func TestAProjectHasItsOwnQuotaAndIsDeletedOnlyWhenEmpty(t *testing.T) {
	f := newFixture(t)
	f.commit(func(txn *Txn) {
		txn.PutProject(&coppicev1.Project{Name: "web", Quota: &coppicev1.Resources{Sessions: 1}})
	})
	inProject := func(s *Session) { s.Project = "web" }
	session := f.put(newSession(creating, inProject))
	assert.ErrorContains(t, f.tryPut(newSession(creating, inProject)), "the project web's quota")
	f.put(newSession(creating))

	deleteProject := func(txn *Txn) { txn.DeleteProject("web") }
	assert.ErrorIs(t, f.try(deleteProject), ErrConflict)
	f.delete(session)
	assert.NoError(t, f.try(deleteProject))
	assert.ErrorIs(t, f.try((*Txn).RequireEmpty), ErrConflict)
}
