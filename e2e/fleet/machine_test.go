//go:build long

package fleet

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"filippo.io/age"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/e2e/site"
	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/testbed"
	"github.com/coppice/coppice/internal/testbed/minio"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// These need one machine at a time, with what a fleet has behind it.

func machine(t *testing.T, settings map[string]any) *stack.Stack {
	local, err := site.Serve(siteName, t.TempDir(), &node{id: "local"})
	require.NoError(t, err)
	t.Cleanup(func() { _ = local.Close() })
	settings["node.pool_size"] = 0
	options := stack.Options{Settings: settings}
	local.Connect(&options)
	return newStack(t, options)
}

func up(t *testing.T, s *stack.Stack) user {
	require.NoError(t, s.Up())
	return newUser(t, s, s.Client)
}

func withRedis(settings map[string]any, redis config.Redis) map[string]any {
	settings["redis.url"], settings["redis.mode"] = redis.URL, redis.Mode
	return settings
}

func (s session) requireSends(value string) {
	s.t.Helper()
	assert.Equal(s.t, "local "+digest(value), s.sh(`curl -sS -H "Authorization: Bearer $TOKEN" https://`+siteName))
}

func TestStorageMovesToS3WhileSessionsRunOnRedisSentinel(t *testing.T) {
	t.Parallel()
	redis, master := testbed.RedisSentinel(t)
	m := machine(t, withRedis(map[string]any{}, redis))
	u := up(t, m)
	asleep, awake := u.create(), u.create()
	master.Kill()
	require.NoError(t, asleep.suspend())
	head := u.coppice("audit", "verify")
	u.coppice("backup", "create", "--no-encryption", filepath.Join(t.TempDir(), "backup")) // That archives the audit log.

	proxy, err := store.NewProxy("127.0.0.1")
	require.NoError(t, err)
	defer proxy.Close()
	bucket := newBucket(t)
	bucket["settings"].(map[string]any)["endpoint"] = proxy.URL
	m.Settings["snapshotter.storage"], m.Settings["snapshotter.previous_storage.name"] = bucket, "local"
	// The sandboxes outlive the services, and so a change of their settings.
	require.NoError(t, m.Signal(u.ctx, "supervisor", syscall.SIGKILL))
	u = up(t, m)
	asleep.user, awake.user = u, u
	generation := awake.get().GetGeneration()
	late := u.create()
	require.NoError(t, late.suspend())

	var packs atomic.Int32
	proxy.Hook(func(r minio.Request) minio.Fault {
		if r.Method == http.MethodPut && strings.HasSuffix(r.Key, ".pack") && packs.Add(1) == 5 {
			assert.NoError(t, m.Signal(u.ctx, "snapshotter", syscall.SIGKILL))
		}
		return minio.None
	})
	result, err := u.Storage.MigrateStorage(u.ctx, &v1.MigrateStorageRequest{})
	require.NoError(t, err)
	assert.Positive(t, result.GetObjects().GetMoved())
	assert.Less(t, result.GetObjects().GetMoved(), result.GetObjects().GetTotal(), "it began again")
	assert.Contains(t, u.coppice("storage", "migrate"), "; 0, of")
	awake.requireIntact()
	assert.Equal(t, generation, awake.get().GetGeneration())

	require.NoError(t, m.Down())
	for _, gone := range []string{"state/snapshotter/storage-local", "volume.btrfs"} {
		require.NoError(t, os.RemoveAll(filepath.Join(m.DataDir, gone)))
	}
	delete(m.Settings, "snapshotter.previous_storage.name")
	u = up(t, m)
	for _, s := range []session{asleep, awake, late} {
		s.user = u
		s.requireIntact()
	}
	u.coppice("audit", "verify", "--head", head)
	assert.NotEmpty(t, objects(t, bucket, "owner"))
}

func TestABackupAndTheBucketBringEverythingBackOnRedisCluster(t *testing.T) {
	t.Parallel()
	const value = "kept-in-the-backup"
	bucket, file := newBucket(t), filepath.Join(t.TempDir(), "backup")
	cluster, _ := testbed.RedisCluster(t)
	old := machine(t, withRedis(map[string]any{"snapshotter.storage": bucket}, cluster))
	u := up(t, old)
	u.setSecret("TOKEN", value)
	policy := filepath.Join(t.TempDir(), "all.rego")
	require.NoError(t, os.WriteFile(policy, []byte("package all\ndecision := {\"verdict\": \"allow\"}\n"), 0o600))
	u.coppice("policy", "set", "all", policy)
	head := u.coppice("audit", "verify")
	key, err := age.GenerateHybridIdentity()
	require.NoError(t, err)
	identity := filepath.Join(t.TempDir(), "identity")
	require.NoError(t, os.WriteFile(identity, []byte(key.String()), 0o600))
	u.coppice("backup", "create", file, "--recipient", key.Recipient().String())

	asleep, awake, deleted := u.create("--name", "asleep", "--secret", "TOKEN", "--policy", "all"), u.create(), u.create()
	asleep.requireSends(value)
	first := u.coppice("snapshot", "--wait-stored", "--name", "first", asleep.id)
	require.NoError(t, asleep.suspend())
	u.coppice("snapshot", "--full", "--wait-stored", awake.id)
	u.coppice("template", "build", "newer:v1", "--session", deleted.id)
	require.NoError(t, deleted.suspend())
	u.remove(deleted.id)
	assert.Contains(t, u.coppice("storage", "recover"), "recovered 0 sessions; 2 were there")

	empty := machine(t, withRedis(map[string]any{"snapshotter.storage": bucket}, old.Config.Redis))
	assert.ErrorContains(t, empty.UpBy("backup", "restore", file), "pass --identity")
	assert.ErrorContains(t, empty.UpBy("backup", "restore", file, "--identity", identity), "restore into an empty one")
	assert.ErrorContains(t, empty.UpBy("backup", "restore", policy), "not a whole backup")
	// Nothing more of it reaches the bucket.
	require.NoError(t, old.Signal(u.ctx, "supervisor", syscall.SIGKILL))
	withRedis(empty.Settings, testbed.StartRedis(t, "appendfsync everysec", "maxmemory 1gb", "maxmemory-policy allkeys-lru").Settings())
	require.NoError(t, empty.UpBy("backup", "restore", file, "--identity", identity))

	u = newUser(t, empty, empty.Client)
	asleep.user, awake.user = u, u
	assert.ElementsMatch(t, []string{asleep.id, awake.id}, strings.Fields(u.coppice("ls", "-q")))
	assert.Contains(t, awake.get().GetStateReason(), "lacks any work since")
	assert.Contains(t, u.coppice("snapshots", "asleep"), first)
	assert.Contains(t, u.refused("exec", awake.id, "--", "true"), "work was lost")
	awake.requireIntact()
	asleep.requireIntact()
	asleep.requireSends(value)
	session{u, u.coppice("create", "--template", "newer:v1"), deleted.token}.requireIntact()
	u.coppice("audit", "verify", "--head", head)
	assert.Contains(t, u.coppice("audit", "--admin"), "SetPolicy name=all")
	assert.Contains(t, u.coppice("audit", "--action", "gap"), "restored from a backup")
	oldKey, _ := client.StackConfig(old.DataDir)
	newKey, _ := client.StackConfig(empty.DataDir)
	assert.Equal(t, oldKey.APIKey, newKey.APIKey)

	for _, said := range []string{u.coppice("doctor"), empty.Logs(100)} {
		assert.Regexp(t, "(?s)appendfsync always.*noeviction", said)
	}
}
