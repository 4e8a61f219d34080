package e2e

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/e2e/stack"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

func (r *rig) onlyNode() *v1.Node {
	r.awaitReadyNode()
	nodes, err := client.Collect(r.ListNodes(r.ctx, nil))
	require.NoError(r.t, err)
	require.Len(r.t, nodes, 1)
	return nodes[0]
}

func (r *rig) awaitWarm(count int) {
	r.t.Helper()
	r.eventually(func(c *assert.CollectT) {
		nodes, err := client.Collect(r.ListNodes(r.ctx, nil))
		require.NoError(c, err)
		require.Len(c, nodes, 1)
		assert.EqualValues(c, count, nodes[0].GetWarmSandboxes())
	})
}

func TestTemplatesAndForkedSnapshotsAreKeptWarm(t *testing.T) {
	t.Parallel()
	r := private(t, stack.Options{Settings: map[string]any{
		"node.pool_size": 1, "node.pool_growth": 8, "scheduler.warm_templates": map[string]any{"default/pinned": 1},
	}})
	parent := r.create()
	token := parent.mark()
	// The counter also keeps every name that it has seen the host have.
	parent.start(bash(`exec 3<> <(:); while :; do echo $(</proc/sys/kernel/hostname) >>/dev/shm/names; read -rt 0.05 -u 3; done`))
	parent.awaitScript("test -s /dev/shm/names")
	point := parent.snapshot(full)
	fork := func() session {
		forked, err := r.Sessions.ForkSession(r.ctx, &v1.ForkSessionRequest{Session: parent.id, Point: &v1.ForkSessionRequest_Snapshot{Snapshot: point}})
		require.NoError(t, err)
		return r.own(forked.GetSessions()[0].GetId())
	}
	fork().remove()
	r.awaitWarm(2)
	hits := r.onlyNode().GetPoolHits()

	child := fork()
	child.requireMark(token)
	child.awaitScript("grep -q $COPPICE_SESSION_ID /dev/shm/names")
	assert.Equal(t, parent.id+" "+child.id, child.sh("echo $(uniq /dev/shm/names)"))
	assert.Equal(t, child.id+" "+child.id, child.sh("echo $(hostname) $(cat /etc/hostname)"))
	require.Equal(t, hits+1, r.onlyNode().GetPoolHits())

	r.cli("template", "build", "pinned", "--session", parent.id+"@"+point)
	r.awaitWarm(3)
	r.createWith(&v1.CreateSessionRequest{Template: "pinned"}).requireMark(token)
	assert.Equal(t, hits+2, r.onlyNode().GetPoolHits())

	r.awaitWarm(3)
	r.cli("template", "rm", "pinned")
	r.awaitWarm(2)
	parent.remove()
	r.awaitWarm(1)
}
