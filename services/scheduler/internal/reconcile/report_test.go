package reconcile

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/testbed"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/fleet"
	"github.com/coppice/coppice/services/scheduler/internal/sessions"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

func TestAReportThatWasNotRecordedLeavesItsLeaseWithTheOrganisation(t *testing.T) {
	const org = "acme"
	db, err := store.Open(config.Redis{URL: testbed.Redis(t)})
	require.NoError(t, err)
	require.NoError(t, db.EnsureOrganisation(t.Context(), org))
	session := sessions.NewRecord(&coppicev1.Session{Organisation: org, State: state.Running, Node: "n", Generation: 1})
	txn := db.Begin(org)
	txn.PutSession(session)
	require.NoError(t, txn.Commit(t.Context()))
	r := &Reconciler{Store: db, Fleet: fleet.New(db, time.Minute, nil), Settings: config.Default().Scheduler}

	current := session.Sandbox()
	stale := &nodev1.SandboxRef{Organisation: org, SessionId: current.GetSessionId(), Generation: current.GetGeneration() + 1}
	answer, err := r.renewUnrecorded(t.Context(), "n", map[string][]*nodev1.Sandbox{org: {{Ref: current}, {Ref: stale}}}, errors.New("the reports' shard is down"))
	require.NoError(t, err)
	assert.Equal(t, []*nodev1.SandboxRef{current}, answer.GetOwned())
	assert.Nil(t, answer.GetLease())
	leased, err := db.HasNodeLease(t.Context(), org, "n")
	require.NoError(t, err)
	assert.True(t, leased)
}
