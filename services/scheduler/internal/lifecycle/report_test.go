package lifecycle

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

func TestALeavingNodeIsNotReleasedWhileItHasACrashedDisk(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	r.node.onCall("TakeSnapshot", 1, func() error { return errInjected })
	r.crash(id)
	r.awaitSession(id, func(s *store.Session) bool { return s.GetState() == failed })
	require.NoError(t, r.fleet.SetDraining(t.Context(), "n", true))
	attempt := func() string {
		r.seeOff("n", "handover")
		require.Eventually(t, func() bool { _, busy := r.chores.Load("empty node n"); return !busy }, time.Minute, 10*time.Millisecond)
		completed, _ := r.handovers.Load("n")
		name, _ := completed.(string)
		return name
	}
	assert.Empty(t, attempt())

	r.report()
	r.awaitSession(id, func(s *store.Session) bool { return !s.Record.GetStranded() })
	assert.Equal(t, "handover", attempt())
}

func TestAReportThatWasNotRecordedLeavesItsLeaseWithTheOrganisation(t *testing.T) {
	r := newRig(t)
	current := r.read(r.create(&coppicev1.CreateSessionRequest{})).Sandbox()
	stale := &nodev1.SandboxRef{Organisation: org, SessionId: current.GetSessionId(), Generation: current.GetGeneration() + 1}
	answer, err := r.renewUnrecorded(t.Context(), "n", []string{org}, map[string][]*nodev1.Sandbox{org: {{Ref: current}, {Ref: stale}}}, errInjected)
	require.NoError(t, err)
	assert.Equal(t, []*nodev1.SandboxRef{current}, answer.GetOwned())
	assert.Nil(t, answer.GetLease())
	leased, err := r.store.HasNodeLease(t.Context(), org, "n")
	require.NoError(t, err)
	assert.True(t, leased)
}
