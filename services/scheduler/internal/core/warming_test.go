package core

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func TestNodesAreToldWhatToKeepWarm(t *testing.T) {
	r := newRig(t)
	source := r.newTemplateSource()
	app, cold := source.build(&coppicev1.TemplateSpec{Name: "app"}), source.build(&coppicev1.TemplateSpec{Name: "cold", Cold: true})
	advise := func(node string, pools ...*nodev1.WarmPool) *nodev1.PoolAdvice {
		advice := r.Warming.Advise(t.Context(), &nodev1.NodeStatus{Node: &coppicev1.Node{Id: node}, Pools: pools})
		require.NotNil(t, advice)
		return advice
	}
	pinned := func(name string) *nodev1.WarmPool {
		r.Warming.Pins = map[string]int{org + "/" + name: 2, org + "/missing": 1, "other/" + name: 1}
		pools := advise(r.node.id).GetPinned()
		require.Len(t, pools, 1)
		assert.EqualValues(t, 2, pools[0].GetCount())
		return pools[0]
	}

	booted := pinned("cold")
	assert.Equal(t, cold.GetDisk().GetId(), booted.GetSnapshot().GetSnapshotId())
	assert.True(t, booted.GetDiskOnly())
	restored := pinned("app")
	assert.Equal(t, app.GetMemory().GetId(), restored.GetSnapshot().GetSnapshotId())
	assert.False(t, restored.GetDiskOnly())
	assert.Empty(t, advise("a node that has never had it").GetPinned())

	forked := &nodev1.WarmPool{Snapshot: r.read(source.session).SnapshotRef(source.snapshot)}
	assert.Empty(t, advise(r.node.id, booted, restored, forked).GetRetired())
	replacement := source.build(&coppicev1.TemplateSpec{Name: "app"})
	assert.Equal(t, []*nodev1.WarmPool{restored}, advise(r.node.id, booted, restored, forked).GetRetired())
	assert.Equal(t, replacement.GetId(), pinned("app").GetSnapshot().GetSessionId())

	assert.False(t, advise(r.node.id).GetDraining())
	require.NoError(t, r.fleet.SetDraining(t.Context(), r.node.id, true))
	assert.True(t, advise(r.node.id).GetDraining())
}
