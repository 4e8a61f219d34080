package fleet

import (
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/internal/testbed/minio"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// keyPrefix begins the keys of the default organisation in Redis.
const keyPrefix = "coppice:{default}:"

func (s session) key() string { return keyPrefix + "session:" + s.id }

// inUpload has do run once, while a snapshot of the session is on its way to storage.
func (w *testFleet) inUpload(s session, do func()) {
	once := sync.OnceFunc(do)
	w.proxy.Hook(func(r minio.Request) minio.Fault {
		if r.Method == http.MethodPut && strings.Contains(r.Key, "images/") && strings.Contains(r.Key, s.id) {
			once()
		}
		return minio.None
	})
}

// lagReplica copies the organisation's records. The result puts that copy in their place,
// as a failover to a replica that was behind does.
func (w *testFleet) lagReplica(u user) (failOver func()) {
	records := func() []string {
		return slices.DeleteFunc(w.redis.Keys(u.ctx, keyPrefix+"*").Val(), func(key string) bool { return strings.Contains(key, "audit") })
	}
	dumps, lives := map[string]*redis.StringCmd{}, map[string]*redis.DurationCmd{}
	_, _ = w.redis.TxPipelined(u.ctx, func(pipe redis.Pipeliner) error { // A key may have expired since.
		for _, key := range records() {
			dumps[key], lives[key] = pipe.Dump(u.ctx, key), pipe.PTTL(u.ctx, key)
		}
		return nil
	})
	return func() {
		_, err := w.redis.TxPipelined(u.ctx, func(pipe redis.Pipeliner) error {
			pipe.Del(u.ctx, records()...)
			for key, dump := range dumps {
				if dump.Err() == nil {
					pipe.RestoreReplace(u.ctx, key, max(lives[key].Val(), 0), dump.Val())
				}
			}
			return nil
		})
		require.NoError(u.t, err)
	}
}

// requireInHistory waits until one of the session's snapshots has a file.
func (s session) requireInHistory(path string) {
	s.t.Helper()
	eventually(s.t, func(c *assert.CollectT) {
		all, err := client.Collect(s.ListSnapshots(s.ctx, &v1.ListSnapshotsRequest{Session: s.id}))
		require.NoError(c, err)
		assert.True(c, slices.ContainsFunc(all, func(one *v1.Snapshot) bool {
			_, err := s.host.Coppice(s.ctx, "cp", s.id+"@"+one.GetId()+":"+path, filepath.Join(s.t.TempDir(), "copy"))
			return err == nil
		}))
	})
}

func redisLosesWrites(t *testing.T, w *testFleet, u user) {
	s := u.create()
	first := u.coppice("snapshot", "--full", "--wait-stored", s.id)
	loseARestore := func(file string) (generation uint64) {
		require.NoError(t, s.suspend())
		failOver := w.lagReplica(u)
		s.sh("touch " + file)
		generation = s.get().GetGeneration()
		failOver()
		return generation
	}

	t.Log("the node's next report brings the sandbox back")
	lost := loseARestore("one")
	s.await(func(now *v1.Session) bool { return now.GetState() == running && now.GetGeneration() == lost })
	s.sh("test -e one")

	t.Log("so does a command that comes first")
	lost = loseARestore("two")
	s.sh("test -e two")
	assert.Equal(t, lost, s.get().GetGeneration())
	s.requireIntact()

	t.Log("a whole run, up to its suspend, is read from storage")
	require.NoError(t, s.suspend())
	failOver := w.lagReplica(u)
	s.sh("touch run")
	require.NoError(t, s.suspend())
	failOver()
	s.sh("test -e run")

	t.Log("a rollback keeps its disk, and takes a new generation")
	lost = loseARestore("three")
	u.coppice("rollback", s.id, first)
	assert.Greater(t, s.get().GetGeneration(), lost)
	s.requireInHistory("three")
	eventually(t, func(c *assert.CollectT) { assert.Len(c, w.live(s.id), 1) })
	s.requireIntact()
}

func redisLosesACreate(t *testing.T, w *testFleet, u user) {
	failOver := w.lagReplica(u)
	s := u.create("--env", "KEPT=yes", "--name", "forgotten", "--policy", "@read-only", "--allow", siteName)
	u.coppice("pause", s.id)
	u.coppice("resume", s.id)
	failOver()
	s.await(func(now *v1.Session) bool { return now.GetState() == running })
	result, err := u.Run(u.ctx, s.id, bash("true"), client.Streams{})
	require.NoError(t, err)
	assert.Contains(t, result.Loss.GetMessage(), "has lost its snapshots")
	assert.Equal(t, []string{"forgotten", "@read-only"}, []string{s.get().GetName(), s.get().GetEgress().GetPolicy()})
	assert.Empty(t, s.get().GetEgress().GetAllow(), "a node's word grants nothing")
	require.NoError(t, s.suspend())
	s.requireIntact()
	assert.Equal(t, "user yes", s.sh("echo $(whoami) $KEPT"))
}

func redisLosesASuspend(t *testing.T, w *testFleet, u user) {
	s := u.create()
	underWay := make(chan string, 1)
	w.inUpload(s, func() { underWay <- w.redis.Dump(u.ctx, s.key()).Val() })
	require.NoError(t, s.suspend())
	snapshot := s.get().GetStoredSnapshotId()

	require.Len(t, underWay, 1)
	before := <-underWay
	loseTheEnd := func() {
		require.NoError(t, w.redis.RestoreReplace(u.ctx, s.key(), 0, before).Err())
		require.NoError(t, w.redis.SAdd(u.ctx, keyPrefix+"pending", s.id).Err())
		assert.Equal(t, snapshot, s.await(func(now *v1.Session) bool { return now.GetState() == suspended }).GetStoredSnapshotId())
	}
	loseTheEnd()

	t.Log("the same when only storage has the snapshot")
	for _, n := range w.nodes {
		require.NoError(t, os.RemoveAll(n.Volume("snapshots", s.id)))
	}
	loseTheEnd()
	assert.NotContains(t, u.coppice("events", s.id), "could not suspend", "undoing the suspend deletes its snapshot")
	s.requireIntact()
}

func redisLosesASession(t *testing.T, w *testFleet, u user) {
	s := u.create()
	require.NoError(t, s.suspend())
	require.NoError(t, s.restore())
	// A real loss would take this mark along with the record.
	eventually(t, func(c *assert.CollectT) { assert.False(c, w.redis.HExists(u.ctx, keyPrefix+"unfiled", s.id).Val()) })
	s.sh("touch later")
	w.inUpload(s, func() { w.redis.Del(u.ctx, s.key()) })
	// Whether this fails depends on whether the node's next report comes before its end.
	_ = s.suspend()

	s.await(func(now *v1.Session) bool { return now.GetState() == paused })
	s.requireIntact()
	s.sh("test -e later")
}
