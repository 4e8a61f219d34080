package fleet

import (
	"net/http"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/testbed/minio"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// keyPrefix begins the keys of the default organisation in Redis.
const keyPrefix = "coppice:{default}:"

func (s session) key() string { return keyPrefix + "session:" + s.id }

// inUpload has do run once, while a snapshot of the session is on its way to storage.
func (w *world) inUpload(s session, do func()) {
	once := sync.OnceFunc(do)
	w.proxy.Hook(func(r minio.Request) minio.Fault {
		if r.Method == http.MethodPut && strings.Contains(r.Key, "images/") && strings.Contains(r.Key, s.id) {
			once()
		}
		return minio.None
	})
}

func redisLosesWrites(t *testing.T, w *world, u user) {
	s := u.create()
	require.NoError(t, s.suspend())
	old, err := w.redis.Dump(u.ctx, s.key()).Result()
	require.NoError(t, err)
	require.NoError(t, s.restore())
	lost := s.get().GetGeneration()

	// As after a failover to a replica that was behind.
	require.NoError(t, w.redis.RestoreReplace(u.ctx, s.key(), 0, old).Err())
	require.NoError(t, s.restore())
	assert.Greater(t, s.get().GetGeneration(), lost)
	assert.Len(t, w.live(s.id), 1)
	s.requireWhole()
}

func redisLosesASuspend(t *testing.T, w *world, u user) {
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
	s.requireWhole()
}

func redisLosesASession(t *testing.T, w *world, u user) {
	s := u.create()
	require.NoError(t, s.suspend())
	require.NoError(t, s.restore())
	// A real loss would take this mark along with the record.
	eventually(t, func(c *assert.CollectT) { assert.False(c, w.redis.HExists(u.ctx, keyPrefix+"unfiled", s.id).Val()) })
	w.inUpload(s, func() { w.redis.Del(u.ctx, s.key()) })
	require.ErrorContains(t, s.suspend(), "Redis has lost session")

	u.coppice("storage", "recover")
	s.requireWhole()
}
