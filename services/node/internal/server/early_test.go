package server

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	"github.com/coppice/coppice/services/node/internal/fake"
)

var (
	forkParent = ref("a", 1)
	forkChild  = &nodev1.SandboxRef{Organisation: forkParent.GetOrganisation(), SessionId: "b", Generation: 1}
	forkPoint  = &nodev1.SnapshotRef{Organisation: forkParent.GetOrganisation(), SessionId: "a", SnapshotId: "point"}
)

// newForkNode runs forkParent, whose text is "text".
func newForkNode(t *testing.T) *node {
	n := newNode(t)
	require.NoError(t, n.start(forkParent))
	require.NoError(t, n.write(forkParent, "text"))
	return n
}

func (n *node) snapshotForFork() error {
	return n.snapshot(&nodev1.TakeSnapshotRequest{Ref: forkParent, SnapshotId: forkPoint.GetSnapshotId(), Full: true, ForFork: true})
}

func (n *node) startFromForkPoint(ref *nodev1.SandboxRef) {
	request := startRequest(ref)
	request.Snapshot = forkPoint
	require.NoError(n.t, n.startWith(request))
}

// awaitParked waits until the second guest has started, and has been frozen.
func (n *node) awaitParked() *fake.Guest {
	fake.Eventually(n.t, "a guest waits for its start", func() bool { return n.Started() == 2 && n.LastGuest().Frozen() })
	return n.LastGuest()
}

func (n *node) awaitResources(want []string) {
	fake.Eventually(n.t, "the early launch has left nothing", func() bool { return slices.Equal(want, n.Resources()) })
}

func (n *node) changes(ref *nodev1.SandboxRef) *nodev1.GetChangesResponse {
	changes, err := n.client.GetChanges(n.t.Context(), &nodev1.GetChangesRequest{Ref: ref})
	require.NoError(n.t, err)
	return changes
}

func TestAForkIsLaunchedBeforeItsSnapshotIsComplete(t *testing.T) {
	n := newForkNode(t)
	thaw := n.Block(fake.Resume)
	taking := fake.Go(n.snapshotForFork)
	thaw.Wait()
	child := n.awaitParked()
	assert.False(t, n.server.Host.Volume.Snapshot("a", "point").Exists())
	thaw.Release()
	require.NoError(t, taking())

	n.startFromForkPoint(forkChild)
	assert.Equal(t, 2, n.Started())
	assert.True(t, child.Running())
	assert.Equal(t, "text", child.Memory())
	assert.Equal(t, "text", n.DiskText(n.server.Host.Volume.Sandbox(child.ID())))

	assert.Equal(t, n.changes(forkParent).GetDiskId(), n.changes(forkChild).GetDiskId())
	assert.False(t, n.changes(forkChild).GetDiskChanged())
	_, err := n.client.DeleteSnapshots(t.Context(), &nodev1.DeleteSnapshotsRequest{Snapshot: forkPoint})
	require.NoError(t, err)
	assert.True(t, n.changes(forkChild).GetDiskChanged(), "it now needs a snapshot of its own")
}

func TestAForkHasWhatTheCheckpointWroteToTheDisk(t *testing.T) {
	n := newForkNode(t)
	parent, checkpoint := n.LastGuest(), n.Block(fake.Checkpoint)
	taking := fake.Go(n.snapshotForFork)
	checkpoint.Wait()
	fake.Eventually(t, "the disk is snapshotted", func() bool { return len(n.StagedDisks()) > 0 })
	parent.WriteToHost("late")
	checkpoint.Release()
	require.NoError(t, taking())
	n.startFromForkPoint(forkChild)
	assert.Equal(t, "late", n.DiskText(n.server.Host.Volume.Sandbox(n.LastGuest().ID())))
}

func TestAForkDoesWithoutAnEarlyLaunchThatFails(t *testing.T) {
	n := newForkNode(t)
	n.Fail(fake.Start, errInjected)
	require.NoError(t, n.snapshotForFork())
	n.startFromForkPoint(forkChild)
	assert.Equal(t, "text", n.LastGuest().Memory())
	assert.True(t, n.LastGuest().Running())
}

func TestAnEarlyLaunchThatIsNotUsedLeavesNothing(t *testing.T) {
	t.Run("the snapshot fails", func(t *testing.T) {
		n := newForkNode(t)
		before := n.Resources()
		n.Fail(fake.Checkpoint, errInjected)
		require.Error(t, n.snapshotForFork())
		n.awaitResources(before)
	})
	t.Run("no start comes", func(t *testing.T) {
		n := newForkNode(t)
		before := n.Resources()
		require.NoError(t, n.snapshotForFork())
		n.awaitParked()
		n.awaitResources(before)
	})
	t.Run("the organisation is purged", func(t *testing.T) {
		n := newForkNode(t)
		require.NoError(t, n.snapshotForFork())
		child := n.awaitParked()
		_, err := n.client.Purge(t.Context(), &nodev1.PurgeRequest{Organisation: forkParent.GetOrganisation(), SessionIds: []string{"a"}})
		require.NoError(t, err)
		assert.NoDirExists(t, string(n.server.Host.Volume.Sandbox(child.ID())))
		n.awaitResources(nil)
	})
}

func TestARollbackIsLaunchedDuringThePause(t *testing.T) {
	n := newForkNode(t)
	require.NoError(t, n.snapshot(&nodev1.TakeSnapshotRequest{Ref: forkParent, SnapshotId: forkPoint.GetSnapshotId(), Full: true}))
	require.NoError(t, n.write(forkParent, "later"))
	flush := n.Block(fake.GuestFlush)
	pausing := fake.Go(func() error {
		next := &nodev1.WarmPool{TemplateDigest: fake.TemplateDigest, Size: fake.Size(), Snapshot: forkPoint}
		_, err := n.client.PauseSandbox(t.Context(), &nodev1.PauseSandboxRequest{Ref: forkParent, Step: 1, Next: next})
		return err
	})
	flush.Wait()
	next := n.awaitParked()
	flush.Release()
	require.NoError(t, pausing())

	n.startFromForkPoint(ref("a", 2))
	assert.Equal(t, 2, n.Started())
	assert.True(t, next.Running())
	assert.Equal(t, "text", next.Memory())
}
