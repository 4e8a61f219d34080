package fleet

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

func TestAFleet(t *testing.T) {
	t.Parallel()
	w := newTestFleet(t)
	w.run(t, "ForksUseOtherNodesUntilTheFleetIsFull", forksOverflowToOtherNodes)
	w.run(t, "ADrainMovesSessionsUnderTheirCommands", drain)
	w.run(t, "ADrainMovesTheDiskIfMemoryCannotBeSaved", drainFallsBack)
	w.run(t, "EachServiceGetsOnlyWhatItsNodeNeeds", leastPrivilege)
	w.run(t, "GatewaysStoreNotesAndAuditRecords", notesAndRecords)
	w.run(t, "JoiningTakesAGoodTokenAFreeIDAndTheSameStorage", joining)
	w.run(t, "RestartsOfTheControlPlaneFreezeNothing", controlPlaneRestarts)
	w.run(t, "ASandboxThatRedisHasLostKeepsItsWork", redisLosesWrites)
	w.run(t, "ASessionWhoseCreateRedisHasLostComesBack", redisLosesACreate)
	w.run(t, "ASuspendWhoseEndRedisHasLostIsFinishedAgain", redisLosesASuspend)
	w.run(t, "ASessionThatRedisLosesInMidStepComesBackFromStorage", redisLosesASession)
	w.run(t, "APartitionAndItsHealingLeaveOneLiveSandbox", partition)
	w.run(t, "SessionsOutliveTheirNodeAndItsDisk", deadNode)
	w.run(t, "AForkIsStoredWhenItsParentIsDeleted", orphanedFork)
	w.run(t, "CertificatesRenewByThemselves", renewal)
	w.run(t, "DeletedSessionsLeaveNoSnapshotAnywhere", func(t *testing.T, w *testFleet, _ user) {
		eventually(t, func(c *assert.CollectT) {
			assert.Empty(c, objects(c, w.storage, "images/org-default/"))
			assert.Empty(c, objects(c, w.storage, "claims/"))
			for _, n := range w.nodes {
				left, _ := filepath.Glob(n.Volume("snapshots", "*", "*"))
				assert.Empty(c, left)
			}
		})
	})
	w.run(t, "Chaos", chaos)
	w.run(t, "ATemplateRunsOnNodesThatDidNotMakeIt", templateReachesOtherNodes)
}

// It comes last, since a template stays in the bucket for a while after it is removed.
func templateReachesOtherNodes(t *testing.T, w *testFleet, u user) {
	var source session
	w.on(u, "a", func() {
		source = u.create()
		u.coppice("template", "build", "travelled", "--session", source.id)
		u.remove(source.id)
	})
	w.on(u, "b", func() {
		made := session{u, u.coppice("create", "--template", "travelled"), source.token}
		made.requireIntact()
		assert.Equal(t, "b", made.get().GetNode())
	})
}

func describe(u user, id string) *v1.Node {
	for n := range u.ListNodes(u.ctx, nil) {
		if n.GetId() == id {
			return n
		}
	}
	return nil
}

func forksOverflowToOtherNodes(t *testing.T, w *testFleet, u user) {
	parent := u.create("--memory", large)
	nodes := []string{parent.get().GetNode()}
	for _, id := range strings.Fields(u.coppice("fork", "-n", "2", parent.id)) {
		child := session{u, id, parent.token}
		child.requireIntact()
		nodes = append(nodes, child.get().GetNode())
	}
	assert.ElementsMatch(t, []string{"a", "b", "c"}, nodes)

	_, err := w.controls[1].Sessions.ForkSession(u.ctx, &v1.ForkSessionRequest{Session: parent.id})
	require.Equal(t, codes.ResourceExhausted, status.Code(err), err)
	assert.IsType(t, &errdetails.RetryInfo{}, status.Convert(err).Details()[0])
	assert.Contains(t, u.refused("create", "--memory", large), "try again in")

	assert.Contains(t, u.refused("node", "drain", nodes[0]), parent.id)
	parent.requireIntact()
	assert.Contains(t, u.coppice("node", "drain", "--suspend", nodes[0]), "suspended 1")
}

func drain(t *testing.T, w *testFleet, u user) {
	var busy, resting session
	w.on(u, "a", func() { busy, resting = u.create(), u.create() })
	early := u.coppice("snapshot", "--full", busy.id)
	busy.sh("touch later")
	u.coppice("snapshot", busy.id)
	u.coppice("pause", resting.id)
	epoch := busy.get().GetEpoch()

	input, feed := io.Pipe()
	drained, output := io.Pipe()
	var attached errgroup.Group
	attached.Go(func() error {
		_, err := u.Run(u.ctx, busy.id, &v1.Command{Args: []string{"cat", "-n"}}, client.Streams{Stdin: input, Stdout: output})
		return errors.Join(err, output.Close())
	})
	lines := bufio.NewScanner(drained)
	echo := func(number int) {
		fmt.Fprintln(feed, "line")
		require.True(t, lines.Scan())
		require.Equal(t, []string{fmt.Sprint(number), "line"}, strings.Fields(lines.Text()))
	}
	echo(1)
	assert.Contains(t, u.refused("node", "rm", "a"), "drain it first")
	assert.Contains(t, u.coppice("node", "drain", "a"), "moved 2 sessions, suspended 0, and stored 1")
	echo(2)
	require.NoError(t, errors.Join(feed.Close(), attached.Wait()))

	assert.Equal(t, epoch, busy.get().GetEpoch())
	assert.Equal(t, paused, resting.get().GetState())
	for _, s := range []session{busy, resting} {
		s.requireIntact()
		assert.NotContains(t, w.live(s.id), "a")
	}
	u.coppice("rollback", busy.id, early)
	busy.requireIntact()
	busy.sh("test ! -e later")

	t.Log("a node that is taken down hands its sessions on")
	leaving := w.nodes[busy.get().GetNode()]
	require.NoError(t, leaving.Down())
	assert.Equal(t, running, busy.get().GetState())
	busy.requireIntact()
	require.NoError(t, leaving.Up())
}

func drainFallsBack(t *testing.T, w *testFleet, u user) {
	s := u.create()
	s.sh("mkfifo p; exec 3<>p; rm p; sleep 999 &")
	from := s.get().GetNode()
	drained, err := u.Nodes.DrainNode(u.ctx, &v1.DrainNodeRequest{Node: from})
	require.NoError(t, err)
	assert.Equal(t, []string{s.id}, drained.GetDiskOnlySessionIds())
	assert.NotContains(t, w.live(s.id), from)
	assert.Regexp(t, "moved.*disk alone.*processes were lost", s.get().GetUnreportedLoss().GetMessage())
	assert.Equal(t, s.token, s.sh("! pgrep python3 && cat mark"))
}

func controlPlaneRestarts(t *testing.T, w *testFleet, u user) {
	s := u.create()
	home := w.nodes[s.get().GetNode()]
	before := home.freezes()
	for _, control := range w.controls {
		require.NoError(t, control.Signal(u.ctx, "scheduler", syscall.SIGKILL))
	}
	w.redis.Kill()
	time.Sleep(time.Second)
	w.redis.Start()
	s.requireIntact()

	t.Log("one scheduler is enough")
	require.NoError(t, w.controls[0].Down())
	require.NoError(t, s.suspend())
	s.requireIntact()
	w.controls[0].Flags = []string{"--fleet", w.controls[0].Config.Fleet.Listen, "--listen", w.controls[0].Config.Scheduler.Listen}
	require.NoError(t, w.controls[0].Up())
	assert.Equal(t, before, home.freezes())
}
