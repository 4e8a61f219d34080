package viewer

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
)

// countedSandbox is a fake that counts the live sandboxes.
type countedSandbox struct {
	Sandbox
	live *atomic.Int32
}

func (countedSandbox) State() nodev1.SandboxState {
	return nodev1.SandboxState_SANDBOX_STATE_RUNNING
}

func (c countedSandbox) Discard() { c.live.Add(-1) }

func TestTheLimitsOfViewers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var live atomic.Int32
		viewers := New(func(context.Context, *nodev1.SnapshotRef, *nodev1.HoldViewersRequest) (Sandbox, error) {
			live.Add(1)
			return countedSandbox{live: &live}, nil
		})
		ctx, release := context.WithCancel(t.Context())
		hold := func(organisation string, snapshot int) error {
			return viewers.Hold(ctx, &nodev1.HoldViewersRequest{Snapshots: []*nodev1.SnapshotRef{{Organisation: organisation, SnapshotId: fmt.Sprint(snapshot)}}})
		}
		requireRefused := func(organisation string) {
			began := time.Now()
			err := hold(organisation, 8)
			require.Equal(t, codes.ResourceExhausted, status.Code(err))
			assert.ErrorContains(t, err, "at most 16 snapshots at once, and 8")
			assert.Equal(t, time.Minute, time.Since(began))
		}
		for _, organisation := range []string{"a", "b"} {
			for snapshot := range 8 {
				require.NoError(t, hold(organisation, snapshot))
			}
			requireRefused(organisation)
		}
		requireRefused("c")

		release()
		time.Sleep(29 * time.Second)
		assert.EqualValues(t, 16, live.Load())
		time.Sleep(2 * time.Second)
		assert.Zero(t, live.Load())
	})
}
