package server

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/internal/ids"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/node/internal/fake"
	"github.com/coppice/coppice/services/node/internal/volume"
)

// tickScheduler acknowledges no tick, or else rejects them all.
type tickScheduler struct {
	nodev1.FleetServiceClient
	rejects bool
}

func (s tickScheduler) ReportTicks(_ context.Context, req *nodev1.ReportTicksRequest, _ ...grpc.CallOption) (*nodev1.ReportTicksResponse, error) {
	response := &nodev1.ReportTicksResponse{}
	for _, sandbox := range req.GetSandboxes() {
		for _, tick := range sandbox.GetTicks() {
			if s.rejects {
				response.RejectedIds = append(response.RejectedIds, tickID(sandbox.GetRef(), tick))
			}
		}
	}
	return response, nil
}

func tickID(ref *nodev1.SandboxRef, tick *nodev1.Tick) string {
	return ids.Tick(ref.GetSessionId(), ref.GetGeneration(), tick.GetSequence())
}

// startTicking starts a sandbox that has something to save, and disk ticks as often as possible.
func (n *node) startTicking(ref *nodev1.SandboxRef) {
	req := startRequest(ref)
	req.Schedule = &coppicev1.SnapshotSchedule{DiskInterval: durationpb.New(time.Millisecond)}
	require.NoError(n.t, n.startWith(req))
	require.NoError(n.t, n.write(ref, "work"))
}

// tickUntil runs the node's ticks until the sandbox has count unreported ones, and returns those.
func (n *node) tickUntil(ref *nodev1.SandboxRef, count int, scheduler tickScheduler) (ticks []*nodev1.Tick) {
	ctx, stop := context.WithCancel(n.t.Context())
	wait := fake.Go(func() error { n.server.Ticks.Run(ctx, scheduler); return nil })
	fake.Eventually(n.t, "the expected number of unreported ticks", func() bool {
		ticks = n.server.Ticks.Unreported(ref)
		return len(ticks) == count
	})
	stop()
	require.NoError(n.t, wait())
	return ticks
}

func (n *node) tickImage(ref *nodev1.SandboxRef, tick *nodev1.Tick) volume.Image {
	return n.server.Host.Volume.Snapshot(ref.GetSessionId(), tickID(ref, tick))
}

// Release 64ae76a wrote the schedule to the same field of the sandbox's record.
func TestAdoptedSandboxIsTickedOnItsRecordedSchedule(t *testing.T) {
	n, ref := newNode(t), ref("a", 1)
	n.startTicking(ref)
	n.restart(false)
	tick := n.tickUntil(ref, 1, tickScheduler{})[0]
	assert.Equal(t, "work", n.DiskText(n.tickImage(ref, tick)))
}

func TestSnapshotReturnsEarlierTicksOnly(t *testing.T) {
	n, ref := newNode(t), ref("a", 1)
	n.startTicking(ref)
	earlier := n.tickUntil(ref, 1, tickScheduler{})[0]
	take := func() {
		reply, err := n.client.TakeSnapshot(t.Context(), &nodev1.TakeSnapshotRequest{Ref: ref, SnapshotId: "requested"})
		require.NoError(t, err)
		require.Len(t, reply.GetEarlierTicks(), 1)
		assert.Equal(t, earlier.GetSequence(), reply.GetEarlierTicks()[0].GetSequence())
	}
	take()

	// A scheduler that takes the operation over repeats the call, here after a restart of the node.
	require.NoError(t, n.write(ref, "more work"))
	n.tickUntil(ref, 2, tickScheduler{})
	require.NoError(t, n.destroy(ref))
	n.restart(false)
	take()
}

func TestCrashedAndResumedSandboxesReturnTheirTicks(t *testing.T) {
	n, ref := newNode(t), ref("a", 1)
	n.startTicking(ref)
	require.NoError(t, n.pause(ref, 1))
	n.restart(false) // Ticks need not wait after the pause of an adopted sandbox.
	whilePaused := n.tickUntil(ref, 1, tickScheduler{})[0]
	assert.True(t, whilePaused.GetInfo().GetOfPausedSandbox())

	require.NoError(t, n.resume(ref, 2))
	require.NoError(t, n.write(ref, "more work"))
	n.tickUntil(ref, 2, tickScheduler{})
	resumed, err := n.client.ResumeSandbox(t.Context(), &nodev1.ResumeSandboxRequest{Ref: ref, Step: 2})
	require.NoError(t, err)
	require.Len(t, resumed.GetEarlierTicks(), 1)
	assert.Equal(t, whilePaused.GetSequence(), resumed.GetEarlierTicks()[0].GetSequence())

	n.LastGuest().Crash("")
	var found *nodev1.GetSandboxResponse
	fake.Eventually(t, "the sandbox to end", func() bool {
		found, _ = n.client.GetSandbox(t.Context(), &nodev1.GetSandboxRequest{Ref: ref})
		return found.GetSandbox().GetState() == nodev1.SandboxState_SANDBOX_STATE_ENDED
	})
	assert.Len(t, found.GetSandbox().GetUnreportedTicks(), 2)
}

func TestRejectedTickIsRemovedAndTakenAgain(t *testing.T) {
	n, ref := newNode(t), ref("a", 1)
	n.startTicking(ref)
	rejected := n.tickUntil(ref, 1, tickScheduler{})[0]
	n.tickUntil(ref, 0, tickScheduler{rejects: true})
	assert.False(t, n.tickImage(ref, rejected).Exists())
	again := n.tickUntil(ref, 1, tickScheduler{})[0]
	assert.Equal(t, "work", n.DiskText(n.tickImage(ref, again)))
}

func TestDeletedSessionLeavesNoTicks(t *testing.T) {
	n, ref := newNode(t), ref("a", 1)
	n.startTicking(ref)
	tick := n.tickUntil(ref, 1, tickScheduler{})[0]
	_, err := n.client.DeleteSnapshots(t.Context(), &nodev1.DeleteSnapshotsRequest{Snapshot: &nodev1.SnapshotRef{SessionId: "a"}})
	require.NoError(t, err)
	assert.False(t, n.tickImage(ref, tick).Exists())
	assert.Empty(t, n.server.Ticks.Unreported(ref))
}
