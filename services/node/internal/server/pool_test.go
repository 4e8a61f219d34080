package server

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	"github.com/coppice/coppice/services/node/internal/ext4"
	"github.com/coppice/coppice/services/node/internal/fake"
	"github.com/coppice/coppice/services/node/internal/pool"
)

func (n *node) awaitOneWarm() {
	n.t.Helper()
	fake.Eventually(n.t, "a warm sandbox waits", func() bool {
		return n.server.Reporter.Status().GetStatus().GetNode().GetWarmSandboxes() == 1
	})
}

func TestCreateTakesAWarmSandbox(t *testing.T) {
	n := newNode(t)
	// The pool resizes the template, so that needs a real filesystem.
	template := n.server.Host.Volume.Template(fake.TemplateDigest)
	require.NoError(t, os.Remove(template.Disk()))
	require.NoError(t, template.Format(t.Context(), fake.Size().GetDiskBytes(), func(*ext4.Writer) error { return nil }))
	n.server.Pool.SetDefault(&nodev1.WarmPool{TemplateDigest: fake.TemplateDigest, Size: fake.Size()})
	n.background(n.server.Pool.Run)
	n.awaitOneWarm()
	warm := n.LastGuest()

	create := startRequest(ref("a", 1))
	create.Snapshot = nil
	require.NoError(t, n.startWith(create))
	require.NoError(t, n.write(ref("a", 1), "text"))
	assert.Equal(t, "text", warm.Memory())
	assert.EqualValues(t, 1, n.server.Pool.Stats().Hits)
}

var warmPoint = &nodev1.SnapshotRef{Organisation: "org-parent", SessionId: "parent", SnapshotId: "s"}

func forkRequest(session string) *nodev1.StartSandboxRequest {
	req := startRequest(ref(session, 1))
	req.Ref.Organisation, req.Snapshot = warmPoint.GetOrganisation(), warmPoint
	return req
}

// newGrowingNode returns a node that has no session, the snapshot warmPoint, and a pool that follows demand.
func newGrowingNode(t *testing.T, prepares bool) *node {
	n := newNode(t)
	n.server.Host.Config.PoolGrowth, n.server.Host.Driver.Prepares = 4, prepares
	var err error
	n.server.Pool, err = pool.New(n.server.Host, n.server.Images)
	require.NoError(t, err)
	n.server.Reporter.Pool = n.server.Pool
	n.background(n.server.Pool.Run)

	parent := ref("parent", 1)
	require.NoError(t, n.start(parent))
	require.NoError(t, n.write(parent, "saved"))
	require.NoError(t, n.snapshot(&nodev1.TakeSnapshotRequest{Ref: parent, SnapshotId: warmPoint.GetSnapshotId(), Full: true}))
	require.NoError(t, n.destroy(parent))
	return n
}

// newForkedNode returns a node that has no session, and a warm sandbox of warmPoint.
func newForkedNode(t *testing.T) (n *node, warm *fake.Guest) {
	n, first := newGrowingNode(t, false), forkRequest("first")
	require.NoError(t, n.startWith(first))
	require.NoError(t, n.destroy(first.GetRef()))
	n.awaitOneWarm()
	return n, n.LastGuest()
}

func TestASecondForkTakesAFrozenSandbox(t *testing.T) {
	n, warm := newForkedNode(t)
	assert.True(t, warm.Frozen())
	assert.Zero(t, n.server.Registry.Allocated().GetMemoryBytes())

	stranger, diskOnly := forkRequest("stranger"), forkRequest("disk")
	stranger.Ref.Organisation, diskOnly.DiskOnly = "other", true
	require.NoError(t, n.startWith(stranger))
	require.NoError(t, n.startWith(diskOnly))
	assert.True(t, warm.Frozen(), "it is for neither of them")

	require.NoError(t, n.startWith(forkRequest("second")))
	assert.True(t, warm.Running())
	assert.Equal(t, "saved", warm.Memory())
	n.awaitOneWarm()
}

func TestAForkOutlivesAWarmSandboxThatFails(t *testing.T) {
	n, warm := newForkedNode(t)
	n.Fail(fake.Resume, errInjected)
	second := forkRequest("second")
	require.NoError(t, n.startWith(second))
	require.NoError(t, n.write(second.GetRef(), "text"))
	assert.Equal(t, "saved", warm.Memory())
}

func TestARestartAdoptsOnlyTheWarmSandboxesThatWereBound(t *testing.T) {
	for name, padding := range map[string]int{"small record": 0, "large record": 1 << 16} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			require.NoError(t, n.start(ref("parent", 1)))
			require.NoError(t, n.snapshot(&nodev1.TakeSnapshotRequest{Ref: ref("parent", 1), SnapshotId: warmPoint.GetSnapshotId(), Full: true}))
			n.server.Pool.Follow(&nodev1.PoolAdvice{Pinned: []*nodev1.WarmPool{{TemplateDigest: fake.TemplateDigest, Size: fake.Size(), Snapshot: warmPoint, Count: 1}}})
			go n.server.Pool.Run(t.Context()) // It is killed with its service, so nothing waits for it.
			n.awaitOneWarm()
			fork := forkRequest("fork")
			fork.Template.Workdir = strings.Repeat("x", padding)
			require.NoError(t, n.startWith(fork))
			require.EqualValues(t, 1, n.server.Pool.Stats().Hits)
			n.awaitOneWarm()

			n.restart(false)
			require.NoError(t, n.write(fork.GetRef(), "text"))
			require.NoError(t, n.destroy(fork.GetRef()))
			require.NoError(t, n.destroy(ref("parent", 1)))
			assert.Empty(t, n.Resources())
		})
	}
}

func TestDeletingASnapshotDestroysItsWarmSandboxes(t *testing.T) {
	for name, remove := range map[string]func(*node) error{
		"the snapshot": func(n *node) error {
			_, err := n.client.DeleteSnapshots(n.t.Context(), &nodev1.DeleteSnapshotsRequest{Snapshot: warmPoint})
			return err
		},
		"its session": func(n *node) error {
			_, err := n.client.DeleteSnapshots(n.t.Context(), &nodev1.DeleteSnapshotsRequest{Snapshot: &nodev1.SnapshotRef{SessionId: warmPoint.GetSessionId()}})
			return err
		},
		"its organisation, during a refill": func(n *node) error {
			refill, second := n.Block(fake.Start), forkRequest("second")
			require.NoError(n.t, n.startWith(second))
			refill.Wait()
			_, err := n.client.Purge(n.t.Context(), &nodev1.PurgeRequest{Organisation: warmPoint.GetOrganisation(), SessionIds: []string{warmPoint.GetSessionId()}})
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			n, _ := newForkedNode(t)
			require.NoError(t, remove(n))
			assert.Empty(t, n.Resources())
		})
	}
}

func TestThePoolGivesWay(t *testing.T) {
	for name, cause := range map[string]func(*node){
		"to a drain":       func(n *node) { n.server.Pool.Follow(&nodev1.PoolAdvice{Draining: true}) },
		"to a replacement": func(n *node) { n.server.Pool.Follow(&nodev1.PoolAdvice{Retired: n.server.Pool.Stats().Warm}) },
		"to a full disk":   func(n *node) { n.SetFreeSpace(2 * fake.Reserve) },
	} {
		t.Run(name, func(t *testing.T) {
			n, _ := newForkedNode(t)
			cause(n)
			fake.Eventually(t, "the warm sandbox is gone", func() bool { return len(n.Resources()) == 0 })
		})
	}
}

func TestARestoreTakesAnEmptySandbox(t *testing.T) {
	n := newGrowingNode(t, true)
	restore := func(generation uint64) (sandboxID string) {
		request := forkRequest("parent")
		request.Ref.Generation, request.Continues = generation, true
		require.NoError(t, n.startWith(request))
		guest := n.LastGuest()
		assert.Equal(t, "saved", guest.Memory())
		require.NoError(t, n.destroy(request.GetRef()))
		return guest.ID()
	}
	preparing := n.Block(fake.Prepare)
	restore(2)
	preparing.Wait()
	empty, err := os.ReadDir(n.server.Host.Config.RunDir)
	require.NoError(t, err)
	require.Len(t, empty, 1)
	next := n.Block(fake.Prepare)
	preparing.Release()
	generation := uint64(2)
	fake.Eventually(t, "a restore takes it", func() bool {
		generation++
		return restore(generation) == empty[0].Name()
	})
	assert.Empty(t, n.server.Pool.Stats().Warm, "schedulers have no use for it")

	next.Wait()
	n.server.Pool.Follow(&nodev1.PoolAdvice{Draining: true})
	next.Release()
	n.awaitResources(nil)
}
