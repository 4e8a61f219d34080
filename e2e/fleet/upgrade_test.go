//go:build long

package fleet

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/e2e/stack"
)

func TestAnOldBuildReachesOnlyTheNodesThatTrustIt(t *testing.T) {
	w, dir := newTestFleet(t), t.TempDir()
	u, a, b := w.user(t), w.nodes["a"], w.nodes["b"]
	w.awaitReady(u)
	usual := describe(u, "b").GetRuntimeDigest()
	require.NoError(t, stack.InstallGVisor(dir, "old"))
	a.Settings["node.drivers.gvisor.runsc"] = filepath.Join(dir, "runsc")
	require.NoError(t, a.Restart())
	w.awaitReady(u)
	var awake, asleep session
	w.on(u, "a", func() { awake, asleep = u.create(), u.create() })
	old := awake.get().GetRuntimeDigest()
	require.NotEqual(t, usual, old)
	require.NoError(t, asleep.suspend())

	t.Log("a node is upgraded under its sandbox")
	delete(a.Settings, "node.drivers.gvisor.runsc")
	require.NoError(t, a.Restart())
	awake.requireIntact()
	assert.EqualValues(t, 1, awake.get().GetGeneration())

	t.Log("the others never had its old build")
	assert.Regexp(t, old+".*node.runtimes.trusted", u.refused("node", "drain", "a"))
	assert.ErrorContains(t, asleep.restore(), "node.runtimes.trusted")
	b.Settings["node.runtimes.trusted"] = []string{old}
	require.NoError(t, b.Restart())
	eventually(t, func(c *assert.CollectT) { assert.NoError(c, asleep.restore()) })
	u.coppice("node", "drain", "a")
	for _, s := range []session{awake, asleep} {
		s.requireIntact()
		assert.Equal(t, []string{"b", old}, []string{s.get().GetNode(), s.get().GetRuntimeDigest()})
	}
	assert.NoDirExists(t, w.nodes["c"].Volume("runtimes", old))

	t.Log("a node that is removed leaves no build behind")
	require.NotEmpty(t, objects(t, w.storage, "images/operator/runtimes/a/"))
	u.coppice("node", "rm", "a")
	eventually(t, func(c *assert.CollectT) { assert.Empty(c, objects(c, w.storage, "images/operator/runtimes/a/")) })
	// It has not joined a fleet, so it has nothing to hand over.
	require.NoError(t, a.Down("--force"))
}
