package server

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/rpc"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	"github.com/coppice/coppice/services/node/internal/fake"
)

func TestSuspendAndRestore(t *testing.T) {
	for name, diskOnly := range map[string]bool{"with memory": false, "disk only": true} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			first := ref("a", 1)
			require.NoError(t, n.start(first))
			require.NoError(t, n.write(first, "unsynced"))
			require.NoError(t, n.pause(first, 1))
			take := &nodev1.TakeSnapshotRequest{Ref: first, SnapshotId: "s", Full: true}
			require.NoError(t, n.snapshot(take))
			require.NoError(t, n.destroy(first))
			assert.Empty(t, n.Resources())
			assert.NoError(t, n.snapshot(take), "a repeated call needs no sandbox")

			restore := startRequest(ref("a", 2))
			restore.Snapshot, restore.DiskOnly = &nodev1.SnapshotRef{SessionId: "a", SnapshotId: "s"}, diskOnly
			require.NoError(t, n.startWith(restore))
			guest := n.LastGuest()
			assert.Equal(t, "unsynced", n.DiskText(n.server.Host.Volume.Sandbox(guest.ID())))
			assert.Equal(t, !diskOnly, guest.Memory() == "unsynced")
		})
	}
}

func TestReserveIsKeptForSuspendsAndDiskSnapshots(t *testing.T) {
	n := newNode(t)
	a := ref("a", 1)
	require.NoError(t, n.start(a))
	n.SetFreeSpace(fake.Reserve - 1)
	requireCode(t, codes.ResourceExhausted, n.start(ref("b", 1)))
	requireCode(t, codes.ResourceExhausted, n.snapshot(&nodev1.TakeSnapshotRequest{Ref: a, SnapshotId: "running", Full: true}))
	assert.NoError(t, n.snapshot(&nodev1.TakeSnapshotRequest{Ref: a, SnapshotId: "disk"}))

	require.NoError(t, n.pause(a, 1))
	assert.NoError(t, n.snapshot(&nodev1.TakeSnapshotRequest{Ref: a, SnapshotId: "suspend", Full: true}))
}

func TestCrashedSandboxCanBeSalvagedAndReplaced(t *testing.T) {
	n := newNode(t)
	a := ref("a", 1)
	require.NoError(t, n.start(a))
	n.LastGuest().Crash("")
	fake.Eventually(t, "the crash is noticed", func() bool {
		found, _ := n.client.GetSandbox(t.Context(), &nodev1.GetSandboxRequest{Ref: a})
		return found.GetSandbox().GetState() == nodev1.SandboxState_SANDBOX_STATE_ENDED
	})
	require.NoError(t, n.snapshot(&nodev1.TakeSnapshotRequest{Ref: a, SnapshotId: "salvage"}))
	assert.NoError(t, n.start(ref("a", 2)))
}

func TestDeletingASessionsSnapshotsDestroysItsSandbox(t *testing.T) {
	n := newNode(t)
	a := ref("a", 1)
	require.NoError(t, n.start(a))
	deleteSnapshots := func(id string) {
		require.NoError(t, n.snapshot(&nodev1.TakeSnapshotRequest{Ref: a, SnapshotId: "s"}))
		_, err := n.client.DeleteSnapshots(t.Context(), &nodev1.DeleteSnapshotsRequest{Snapshot: &nodev1.SnapshotRef{SessionId: "a", SnapshotId: id}})
		require.NoError(t, err)
		assert.False(t, n.server.Host.Volume.Snapshot("a", "s").Exists())
	}
	deleteSnapshots("s")
	assert.True(t, n.LastGuest().Running())
	deleteSnapshots("")
	assert.Empty(t, n.Resources())
}

func TestPurgeDestroysOnlyOneOrganisationsSandboxes(t *testing.T) {
	n := newNode(t)
	require.NoError(t, n.start(ref("kept", 1)))
	launch := n.Block(fake.Start)
	start := fake.Go(func() error { return n.start(ref("purged", 1)) })
	launch.Wait()
	_, err := n.client.Purge(t.Context(), &nodev1.PurgeRequest{Organisation: "org-purged", SessionIds: []string{"purged"}})
	require.NoError(t, err)
	require.Error(t, start())
	assert.False(t, n.LastGuest().Running())
	assert.NoError(t, n.write(ref("kept", 1), "text"))
}

func TestRelayForwardsOnlyWorkCalls(t *testing.T) {
	n := newNode(t)
	require.NoError(t, n.start(ref("a", 1)))
	ctx := rpc.WithSandbox(t.Context(), "a", 1)
	made, err := guestv1.NewWorkServiceClient(n.conn).MakeDirectory(ctx, &guestv1.MakeDirectoryRequest{CallId: "text"})
	require.NoError(t, err)
	assert.True(t, made.GetCreated())
	assert.Equal(t, "text", n.LastGuest().Memory())

	_, err = guestv1.NewControlServiceClient(n.conn).Flush(ctx, &guestv1.FlushRequest{})
	requireCode(t, codes.Unimplemented, err)
	assert.True(t, rpc.IsNotDelivered(n.write(ref("unknown", 1), "text")))

	n.Fail(fake.GuestWork, status.Error(codes.Unauthenticated, "forged"))
	requireCode(t, codes.Unknown, n.write(ref("a", 1), "text"))
}
