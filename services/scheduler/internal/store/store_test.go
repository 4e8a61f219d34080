package store

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/testbed"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	org       = "acme"
	running   = coppicev1.SessionState_SESSION_STATE_RUNNING
	suspended = coppicev1.SessionState_SESSION_STATE_SUSPENDED
	failed    = coppicev1.SessionState_SESSION_STATE_FAILED
)

// fixture is a store on a Redis of its own.
type fixture struct {
	*Store
	t        *testing.T
	settings config.Redis
}

func newFixture(t *testing.T) fixture {
	t.Parallel()
	return fixture{t: t, settings: config.Redis{URL: testbed.Redis(t)}}.another()
}

// another returns a second scheduler's store on the same Redis.
func (f fixture) another() fixture {
	s, err := Open(f.settings)
	require.NoError(f.t, err)
	f.t.Cleanup(func() { _ = s.Close() })
	return fixture{s, f.t, f.settings}
}

// newSession returns a session that runs on the node "a", and is not stored yet.
func newSession(changes ...func(*Session)) *Session {
	session := NewSession(&recordv1.Session{Session: &coppicev1.Session{
		Organisation: org, Id: ids.Session.New(), CreateTime: timestamppb.Now(), State: running, Node: "a",
		Size: &coppicev1.Size{Cpus: 1, MemoryBytes: 100, DiskBytes: 1000},
	}})
	for _, change := range changes {
		change(session)
	}
	return session
}

func (f fixture) try(change func(*Txn)) error {
	txn := f.Begin(org)
	change(txn)
	return txn.Commit(f.t.Context())
}

func (f fixture) commit(change func(*Txn)) {
	f.t.Helper()
	require.NoError(f.t, f.try(change))
}

func (f fixture) tryPut(session *Session) error {
	return f.try(func(txn *Txn) { txn.PutSession(session) })
}

func (f fixture) put(session *Session) *Session {
	f.t.Helper()
	require.NoError(f.t, f.tryPut(session))
	return session
}

func (f fixture) delete(session *Session) {
	f.t.Helper()
	f.commit(func(txn *Txn) { txn.DeleteSession(session) })
}

func (f fixture) get(idOrName string) *Session {
	f.t.Helper()
	return must(f.Session(f.t.Context(), org, idOrName))
}

// keys lists an organisation's keys without their prefix, apart from the markers of transactions.
func (f fixture) keys(org string) (names []string) {
	prefix := database.OrgKey(org, "")
	for _, key := range must(f.db.Redis.Keys(f.t.Context(), prefix+"*").Result()) {
		if name := key[len(prefix):]; !strings.HasPrefix(name, "txn:") {
			names = append(names, name)
		}
	}
	return names
}

// must returns the result of a read that cannot fail while Redis runs.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
