package fleet

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/coppice/coppice/client"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// awaitUpload has a session's present state stored by its own schedule.
func (s session) awaitUpload() {
	s.coppice("update", s.id, "--full-every", "1s", "--pause-budget", "100%", "--upload-every", "1s")
	s.await(func(now *v1.Session) bool { return now.GetStoredSnapshotId() != "" })
	s.coppice("update", s.id, "--full-every", "never")
}

func (s session) awaitElsewhere(state v1.SessionState, left string) *v1.Session {
	s.t.Helper()
	return s.await(func(now *v1.Session) bool { return now.GetState() == state && now.GetNode() != left })
}

func partition(t *testing.T, w *testFleet, u user) {
	var stored, unstored session
	w.on(u, "a", func() { stored, unstored = u.create("--allow", siteName), u.create() })
	a := w.nodes["a"]
	_, err := u.Start(u.ctx, stored.id, bash("while sleep 0.3; do curl -sm 2 https://"+siteName+"/beat; done"))
	require.NoError(t, err)
	_, err = u.Start(u.ctx, unstored.id, bash("while sleep 0.3; do date +%s >>beats; done"))
	require.NoError(t, err)
	stored.awaitUpload()
	eventually(t, func(c *assert.CollectT) { assert.NotZero(c, a.beats[1].Load()) })
	before := unstored.get()

	stored.coppice("update", stored.id, "--disk-every", "never", "--upload-every", "never")
	// The loss is counted up to the node's last report, and those are two seconds apart.
	time.Sleep(3 * time.Second)
	stored.sh("touch unstored")

	heal := a.partition(t)
	cut := time.Now()
	back := stored.awaitElsewhere(running, "a")
	assert.Contains(t, back.GetStateReason(), "node a stopped reporting")
	_, err = u.Run(u.ctx, stored.id, bash("true"), client.Streams{})
	rewound := client.FilesLost(err).GetRewound().AsDuration()
	assert.Positive(t, rewound, "the first command fails, and says how much was lost: %v", err)
	uploaded, err := u.Snapshots.GetSnapshot(u.ctx, &v1.GetSnapshotRequest{Session: stored.id, Snapshot: back.GetStoredSnapshotId()})
	require.NoError(t, err)
	assert.LessOrEqual(t, rewound, cut.Sub(uploaded.GetSnapshot().GetCreateTime().AsTime()), "the wait for the node is no lost work")
	stored.sh("test ! -e unstored")
	stored.requireIntact()
	successor := w.nodes[back.GetNode()]
	eventually(t, func(c *assert.CollectT) { assert.NotZero(c, successor.beats[0].Load()) })
	assert.Equal(t, failed, unstored.get().GetState())
	assert.Equal(t, []string{"a"}, w.live(unstored.id), "it is frozen, and never killed")

	heal()
	after := unstored.await(func(now *v1.Session) bool { return now.GetState() == running })
	assert.Equal(t, []uint64{before.GetGeneration(), before.GetEpoch()}, []uint64{after.GetGeneration(), after.GetEpoch()})
	unstored.requireIntact()
	unstored.sh(`sleep 1; awk 'last && $1 - last >= 3 { stood = 1 } { last = $1 } END { exit !stood }' beats`)
	eventually(t, func(c *assert.CollectT) { assert.Equal(c, []string{successor.id}, w.live(stored.id)) })
	stored.requireInHistory("unstored")
	assert.Less(t, a.beats[1].Load(), successor.beats[0].Load(), "both were heard from at once")
}

func deadNode(t *testing.T, w *testFleet, u user) {
	const value = "a-value-for-the-fleet"
	u.setSecret("TOKEN", value)
	var asleep, resting, doomed, forgotten session
	w.on(u, "a", func() {
		asleep, resting, doomed, forgotten = u.create("--secret", "TOKEN"), u.create(), u.create(), u.create()
	})
	address := asleep.sh("getent hosts " + siteName + " | cut -d' ' -f1")
	require.NoError(t, asleep.suspend())
	resting.awaitUpload()
	u.coppice("pause", resting.id)
	beforeSuspend := w.redis.Dump(u.ctx, forgotten.key()).Val()
	require.NoError(t, forgotten.suspend())

	a := w.nodes["a"]
	heal := a.partition(t)
	// Redis loses a whole suspend along with the node.
	require.NoError(t, w.redis.RestoreReplace(u.ctx, forgotten.key(), 0, beforeSuspend).Err())
	require.NoError(t, w.redis.SAdd(u.ctx, keyPrefix+"placed:a", forgotten.id).Err())
	var death errgroup.Group
	death.Go(func() error { return errors.Join(a.Down("--force"), os.RemoveAll(a.DataDir)) })
	resting.awaitElsewhere(paused, "a")
	require.NoError(t, death.Wait())
	assert.Contains(t, u.refused("exec", resting.id, "--", "true"), "work was lost", "it ran between its upload and its pause")
	resting.requireIntact()
	forgotten.await(func(now *v1.Session) bool { return now.GetState() == suspended })
	forgotten.requireIntact()
	assert.Contains(t, u.refused("exec", doomed.id, "--", "true"), "no snapshot is within reach")

	sent := asleep.sh(fmt.Sprintf(`curl -sS --resolve %s:443:%s -H "Authorization: Bearer $TOKEN" https://%[1]s`, siteName, address))
	assert.Equal(t, asleep.get().GetNode()+" "+digest(value), sent)
	assert.NotEqual(t, "a", asleep.get().GetNode())
	asleep.requireIntact()

	t.Log("an empty host takes the node's place")
	heal()
	require.NoError(t, a.Up())
	doomed.await(func(now *v1.Session) bool { return strings.Contains(now.GetStateReason(), "no longer has the sandbox") })
}

func orphanedFork(t *testing.T, w *testFleet, u user) {
	parent := u.create()
	point := u.coppice("snapshot", "--full", "--wait-stored", parent.id)
	fork := session{u, u.coppice("fork", parent.id, "--at", point), parent.token}
	u.remove(parent.id)
	stored := fork.await(func(now *v1.Session) bool { return now.GetStoredSnapshotId() != "" }).GetStoredSnapshotId()
	assert.NotEmpty(t, objects(t, w.storage, "images/org-default/sessions/"+fork.id+"/"+stored))
}
