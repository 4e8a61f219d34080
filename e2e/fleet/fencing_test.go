//go:build long

package fleet

import (
	"fmt"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A node service that is stopped cannot freeze its sandboxes.
func TestWithoutFencingThePulsesShowTwoLiveSandboxes(t *testing.T) {
	newWorld(t).run(t, "stopped", func(t *testing.T, w *world, u user) {
		var s session
		w.on(u, "a", func() { s = u.create("--allow", fmt.Sprint("tcp://", pulseName, ":", pulsePort)) })
		_, err := u.Start(u.ctx, s.id, bash(pulseScript))
		require.NoError(t, err)
		s.awaitUpload()
		require.NoError(t, w.pulses.Check())

		require.NoError(t, w.nodes["a"].Signal(u.ctx, "node", syscall.SIGSTOP))
		t.Cleanup(func() { assert.NoError(t, w.nodes["a"].Signal(u.ctx, "node", syscall.SIGCONT)) })
		eventually(t, func(c *assert.CollectT) {
			assert.ErrorContains(c, w.pulses.Check(), s.id+" had two live sandboxes")
		})
	})
}

// TCP sends the start again once the link is back, and by then the node may have a new lease.
func TestAStartThatACutLinkHeldUpRunsNothing(t *testing.T) {
	newWorld(t).run(t, "late", func(t *testing.T, w *world, u user) {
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
