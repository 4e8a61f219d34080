//go:build long

package fleet

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/e2e/stack"
)

// createWithHeartbeat makes a session that runs a script which sends heartbeats.
func (w *testFleet) createWithHeartbeat(u user, script string) session {
	s := u.create("--allow", fmt.Sprint("tcp://", heartbeatHost, ":", heartbeatPort), "--allow", siteName)
	_, err := u.Start(u.ctx, s.id, bash(script))
	require.NoError(u.t, err)
	return s
}

// awaitHeartbeats waits for two seconds' worth of a session's heartbeats.
func (w *testFleet) awaitHeartbeats(s session) {
	s.t.Helper()
	before := w.heartbeats.Count(s.id)
	eventually(s.t, func(c *assert.CollectT) { assert.Greater(c, w.heartbeats.Count(s.id), before+8) })
}

func TestTheGatewayEnforcesTheLease(t *testing.T) {
	w := newTestFleet(t)
	w.run(t, "ARestartOfTheNodeOrGatewayKeepsEgress", restartsKeepEgress)
	w.run(t, "AHungNodeServiceLosesEgressBeforeTheTakeover", hungNodeService)
	// This comes last, because the fleet's check of heartbeats is invalid after it.
	w.run(t, "TheHeartbeatsShowTwoLiveSandboxes", func(t *testing.T, w *testFleet, u user) {
		first := w.createWithHeartbeat(u, heartbeatScript)
		w.awaitHeartbeats(first)
		w.createWithHeartbeat(u, strings.Replace(heartbeatScript, "echo $id", "echo "+first.id, 1))
		eventually(t, func(c *assert.CollectT) {
			assert.ErrorContains(c, w.heartbeats.Check(), first.id+" had two live sandboxes")
		})
	})
}

func restartsKeepEgress(t *testing.T, w *testFleet, u user) {
	s := w.createWithHeartbeat(u, heartbeatScript)
	before := s.get()
	for _, service := range []string{"node", "gateway"} {
		require.NoError(t, w.nodes[before.GetNode()].Signal(u.ctx, service, syscall.SIGKILL))
		w.awaitHeartbeats(s)
	}

	t.Log("one connection outlasts several leases")
	s.sh(fmt.Sprintf("exec 3<>/dev/tcp/%s/%d; ! read -t %d <&3; read -t 1 <&3; test $? -gt 128", heartbeatHost, heartbeatPort, int(stack.Scaled(nodeTimeout).Seconds())))
	assert.Equal(t, before.GetGeneration(), s.get().GetGeneration())
}

// A node service that is stopped cannot freeze its sandboxes.
func hungNodeService(t *testing.T, w *testFleet, u user) {
	var s session
	w.on(u, "a", func() { s = w.createWithHeartbeat(u, heartbeatScript) })
	// Each round looks the site up and opens a new connection to it.
	_, err := u.Start(u.ctx, s.id, bash("while sleep 0.3; do curl -sm 2 https://"+siteName+"/beat; done"))
	require.NoError(t, err)
	s.awaitUpload()
	a := w.nodes["a"]
	eventually(t, func(c *assert.CollectT) { assert.NotZero(c, a.beats[1].Load()) })

	require.NoError(t, a.Signal(u.ctx, "node", syscall.SIGSTOP))
	t.Cleanup(func() { assert.NoError(t, a.Signal(u.ctx, "node", syscall.SIGCONT)) })
	successor := w.nodes[s.awaitElsewhere(running, "a").GetNode()]
	eventually(t, func(c *assert.CollectT) { assert.NotZero(c, successor.beats[0].Load()) })
	w.awaitHeartbeats(s)
	require.NoError(t, w.heartbeats.Check())

	require.NoError(t, a.Signal(u.ctx, "gateway", syscall.SIGKILL))
	w.awaitHeartbeats(s)
	w.awaitHeartbeats(s)
	require.NoError(t, w.heartbeats.Check())
	assert.Less(t, a.beats[1].Load(), successor.beats[0].Load(), "both were heard from at once")
	assert.Contains(t, w.live(s.id), "a", "only the gateway has cut the old sandbox off")
}

// TCP sends the start again once the link is back, and by then the node may have a new lease.
func TestAStartThatACutLinkHeldUpRunsNothing(t *testing.T) {
	newTestFleet(t).run(t, "late", func(t *testing.T, w *testFleet, u user) {
		var s session
		w.on(u, "a", func() { s = u.create() })
		require.NoError(t, s.suspend())
		w.awaitReady(u)

		// The restore goes first to the node that has the snapshot.
		heal := w.nodes["a"].partition(t)
		require.NoError(t, s.restore())
		require.NotEqual(t, "a", s.get().GetNode())
		heal()
		assert.Never(t, func() bool { return slices.Contains(w.live(s.id), "a") }, 2*nodeTimeout, 50*time.Millisecond)
	})
}
