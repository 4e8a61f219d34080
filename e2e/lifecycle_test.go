package e2e

import (
	"fmt"
	"strconv"
	"testing"
	"time"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/client"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

func TestPromise1AnAnsweredCallIsTrue(t *testing.T) {
	r := shared(t)
	access, err := client.StackConfig(r.DataDir)
	require.NoError(t, err)
	access.RetryFor = -1
	impatient, err := client.New(access)
	require.NoError(t, err)
	defer impatient.Close()
	works := func(s session, after string) {
		require.Equal(t, running, s.get().GetState(), after)
		result, err := impatient.Run(r.ctx, s.id, &v1.Command{Args: []string{"true"}}, client.Streams{})
		require.NoError(t, err, after)
		require.Zero(t, result.Exit.GetCode(), after)
	}

	for range poolSize + 1 {
		works(r.create(), "create")
	}
	s := r.create()
	s.pause()
	require.Equal(t, paused, s.get().GetState())
	s.resume()
	works(s, "resume")
	s.suspend()
	require.Equal(t, suspended, s.get().GetState())
	s.restore()
	works(s, "restore")
	for _, child := range s.fork(2) {
		works(child, "fork")
	}
	for _, kind := range []v1.SnapshotKind{full, disk} {
		snapshot := s.snapshot(kind)
		works(s, "snapshot")
		s.rollback(snapshot)
		works(s, "rollback")
	}
}

func TestPromise2NothingAcknowledgedIsLost(t *testing.T) {
	s := shared(t).create()
	token := s.mark()
	for _, step := range []func() session{
		func() session { s.pause(); return s },
		func() session { s.suspend(); return s },
		func() session { s.pause(); s.suspend(); s.dropLocalSnapshots(); return s },
		func() session { return s.fork(1)[0] },
		func() session { s.pause(); return s.fork(1)[0] },
		func() session { s.suspend(); return s.fork(1)[0] },
	} {
		const sums = "sha256sum unsynced /tmp/unsynced /dev/shm/unsynced"
		written := s.sh("head -c 1M /dev/urandom | tee unsynced /tmp/unsynced >/dev/shm/unsynced; " + sums)
		after := step()
		require.Equal(t, written, after.sh(sums))
		after.requireMark(token)
	}
}

func TestPromise2ADiskSnapshotHasUnsyncedWrites(t *testing.T) {
	s := shared(t).create()
	token := s.mark()
	snapshot := s.snapshot(disk)
	s.sh("rm mark")
	assert.True(t, s.rollback(snapshot).GetProcessesRestarted())
	assert.Equal(t, token, s.sh("! pgrep python3 && cat mark"))
}

func TestRollbackCanBeUndone(t *testing.T) {
	s := shared(t).create()
	token, snapshot, epoch := s.mark(), s.snapshot(full), s.get().GetEpoch()
	s.sh("pkill python3; rm mark; echo later >file")

	back := s.rollback(snapshot)
	assert.False(t, back.GetProcessesRestarted())
	assert.NotEqual(t, epoch, back.GetSession().GetEpoch())
	s.requireMark(token)
	s.sh("test ! -e file")

	s.rollback(back.GetUndoSnapshotId())
	assert.Equal(t, "later", s.sh("test ! -e mark && cat file"))
}

func TestForksAreIndependentAndOutliveTheirParent(t *testing.T) {
	parent := shared(t).create()
	token := parent.mark()
	children := parent.fork(2)
	children[0].sh("touch first")
	parent.sh("test ! -e first")
	parent.remove()

	assert.Equal(t, parent.id, children[1].get().GetParentSessionId())
	children[1].suspend()
	children[1].dropLocalSnapshots()
	children[1].requireMark(token)
	children[1].sh("test ! -e first")
}

func TestSettingsSurviveRestoreAndFork(t *testing.T) {
	request := &v1.CreateSessionRequest{
		Size:   &v1.Size{Cpus: 1, MemoryBytes: 256 * units.MiB, DiskBytes: 2 * units.GiB},
		Env:    map[string]string{"KEPT": "a b\n=ü", "LAYERED": "session"},
		Labels: map[string]string{"team": "{x}:*"},
	}
	s := shared(t).createWith(request)
	s.suspend()
	s.restore()
	for _, one := range []session{s, s.fork(1)[0]} {
		got := one.get()
		assert.Equal(t, request.GetEnv(), got.GetEnv())
		assert.Equal(t, request.GetLabels(), got.GetLabels())
		assert.EqualExportedValues(t, request.GetSize(), got.GetSize())

		command := bash(`echo "$KEPT|$LAYERED|$USER|$PWD"`)
		command.Env = map[string]string{"LAYERED": "command"}
		output, _ := one.exec(command)
		assert.Equal(t, "a b\n=ü|command|user|/home/user", output)
	}
}

func TestPromise8ForksAreFresh(t *testing.T) {
	parent := shared(t).create()
	// This process predates the fork, so it shows what running programs see.
	parent.start(bash(`until [ -e go ]; do sleep 0.05; done; head -c 16 /dev/urandom | base64 >drawn.new; mv drawn.new drawn`))
	seen := map[string]bool{}
	for _, s := range append(parent.fork(3), parent) {
		assert.Equal(t, s.id, s.sh("hostname"))
		s.awaitScript("touch go; test -e drawn")
		drawn := s.sh("cat drawn")
		assert.False(t, seen[drawn], "two sessions drew %s", drawn)
		seen[drawn] = true
	}
}

func TestPromise8TheClockIsRightAfterASleep(t *testing.T) {
	const nap, slack = 2 * time.Second, 500 * time.Millisecond
	r := shared(t)
	frozen, stored, rewound := r.create(), r.create(), r.create()
	snapshot := rewound.snapshot(full)
	frozen.pause()
	stored.suspend()
	time.Sleep(nap)

	check := func(s session, what string) {
		before := time.Now()
		nanoseconds, err := strconv.ParseInt(s.sh("date +%s%N"), 10, 64)
		require.NoError(t, err)
		assert.WithinRange(t, time.Unix(0, nanoseconds), before.Add(-slack), time.Now().Add(slack), what)
	}
	frozen.resume()
	check(frozen, "resumed")
	check(stored.fork(1)[0], "forked")
	stored.restore()
	check(stored, "restored")
	rewound.rollback(snapshot)
	check(rewound, "rolled back")
}

func TestThePoolFollowsDemand(t *testing.T) {
	r := exclusive(t)
	r.reconfigure("node.pool_growth", 2)
	node := func() *v1.Node {
		r.awaitReadyNode()
		nodes, err := client.Collect(r.ListNodes(r.ctx, nil))
		require.NoError(t, err)
		return nodes[0]
	}
	create := func() { r.createBy("--memory", "160MiB").remove() }
	create()
	create()
	r.eventually(func(c *assert.CollectT) { assert.Greater(c, int(node().GetWarmSandboxes()), poolSize) })
	before := node().GetPoolHits()
	create()
	assert.Equal(t, before+1, node().GetPoolHits())
}

func TestPromise5DeleteWorksFromEveryState(t *testing.T) {
	r := shared(t)
	for state, reach := range map[v1.SessionState]func(session){
		running: func(session) {}, paused: session.pause, suspended: session.suspend, failed: session.crashUntilGivenUp,
	} {
		r.run(state.String(), func(_ *testing.T, r *rig) {
			s := r.create()
			s.snapshot(disk)
			reach(s)
			s.awaitState(state)
			s.remove()
		})
	}
}

func TestEventsRecordEachStateChange(t *testing.T) {
	s := shared(t).create()
	s.pause()
	s.resume()
	s.suspend()
	s.restore()
	events, err := client.Collect(s.WatchEvents(s.ctx, &v1.WatchEventsRequest{Session: s.id}))
	require.NoError(t, err)
	var types []v1.EventType
	for _, event := range events {
		types = append(types, event.GetType())
	}
	require.Regexp(t, "_CREATED.*_PAUSED.*_RESUMED.*_SUSPENDED.*_RESTORED", fmt.Sprint(types))

	rest, err := client.Collect(s.WatchEvents(s.ctx, &v1.WatchEventsRequest{Session: s.id, After: events[1].GetCursor()}))
	require.NoError(t, err)
	require.NotEmpty(t, rest)
	assert.Equal(t, events[2].GetCursor(), rest[0].GetCursor())
}
