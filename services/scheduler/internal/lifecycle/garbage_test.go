package lifecycle

import (
	"testing"

	"github.com/stretchr/testify/require"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// The node may have fetched a snapshot for it.
func TestANodeWhoseStartFailedIsClearedOfTheSession(t *testing.T) {
	r := newRig(t)
	var failed string
	r.node.onCall("StartSandbox", 1, func() error {
		for key := range r.node.sandboxes {
			failed = key.session
		}
		return errInjected
	})
	_, err := r.Create(t.Context(), org, &coppicev1.CreateSessionRequest{})
	require.ErrorContains(t, err, "injected")

	var cleared []string
	require.NoError(t, r.store.CollectGarbage(t.Context(), org, "n", func(ref *nodev1.SnapshotRef) error {
		cleared = append(cleared, ref.GetSessionId())
		return nil
	}))
	require.Equal(t, []string{failed}, cleared)
}
