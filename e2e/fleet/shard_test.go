//go:build long

package fleet

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/testbed"
)

// newSmallFleet is one control host and the node a.
func newSmallFleet(t *testing.T, redis config.Redis) (*testFleet, user) {
	w := &testFleet{storage: newBucket(t)}
	proxy, err := store.NewProxy(hub)
	require.NoError(t, err)
	t.Cleanup(func() { _ = proxy.Close() })
	w.storage["settings"].(map[string]any)["endpoint"] = proxy.URL

	settings := map[string]any{"snapshotter.storage": w.storage, "scheduler.node_timeout": stack.Scaled(nodeTimeout)}
	settings["scheduler.default_size"] = map[string]any{"cpus": 1, "memory": "128MiB", "disk": "2GiB"}
	settings["scheduler.default_snapshots"] = map[string]any{"disk_interval": "0s", "full_interval": "0s"}
	control := newStack(t, stack.Options{Flags: []string{"--fleet", hub + ":0"}, Settings: withRedis(settings, redis)})
	u := up(t, control)
	w.nodes = map[string]*node{"a": w.newNode(t, "a", 0, "--join", control.Config.Fleet.Listen, "--token", u.coppice("node", "token"))}
	require.NoError(t, w.nodes["a"].Up())
	return w, u
}

// Each master hangs in turn, so the fleet's own keys are also unreachable at some time.
func TestAHungRedisShardCostsOnlyItsOwnOrganisationsTheirLease(t *testing.T) {
	cluster, masters := testbed.RedisCluster(t, "cluster-require-full-coverage no", "cluster-node-timeout 5000")
	w, operator := newSmallFleet(t, cluster)

	// The node runs one session for each master, whose other organisations have none.
	sessions := make([]session, len(masters))
	for i := range 24 {
		org := fmt.Sprint("org-", i)
		key := operator.coppice("org", "create", org)
		shard := slices.IndexFunc(masters, func(master *testbed.RedisServer) bool { return master.Exists(operator.ctx, "{"+org+"}").Err() == nil })
		if sessions[shard].id == "" {
			sessions[shard] = w.createWithHeartbeatAs(operator, key)
		}
	}

	for shard, master := range masters {
		for _, s := range sessions {
			w.awaitHeartbeats(s)
		}
		frozen := w.nodes["a"].freezes()
		resume := master.Hang()
		time.Sleep(stack.Scaled(nodeTimeout))
		unreachable := w.heartbeats.Count(sessions[shard].id)
		for _, healthy := range slices.Delete(slices.Clone(sessions), shard, shard+1) {
			w.awaitHeartbeats(healthy)
		}
		assert.Equal(t, unreachable, w.heartbeats.Count(sessions[shard].id), "a sandbox whose record cannot be read runs past its lease")
		assert.Equal(t, frozen+1, w.nodes["a"].freezes(), "master %d", shard)
		resume()
		// The others count it as failed for a while, and a cluster needs most of its masters.
		eventually(t, func(c *assert.CollectT) {
			for _, master := range masters {
				assert.NotContains(c, master.ClusterNodes(operator.ctx).Val(), "fail")
			}
		})
	}
	for _, s := range sessions {
		w.awaitHeartbeats(s)
		assert.EqualValues(t, 1, s.get().GetGeneration())
	}
}

// createWithHeartbeatAs makes a session that sends heartbeats, in the organisation of an API key.
func (w *testFleet) createWithHeartbeatAs(operator user, key string) session {
	t := operator.t
	access, err := client.StackConfig(operator.host.DataDir)
	require.NoError(t, err)
	access.APIKey = key
	api, err := client.New(access)
	require.NoError(t, err)
	t.Cleanup(func() { _ = api.Close() })
	host := *operator.host
	host.Wrapper = []string{"env", "COPPICE_API_KEY=" + key}
	return w.createWithHeartbeat(newUser(t, &host, api), heartbeatScript)
}
