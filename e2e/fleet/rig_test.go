package fleet

import (
	"bufio"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/http"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/e2e/history"
	"github.com/coppice/coppice/e2e/site"
	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/sandboxnet"
	"github.com/coppice/coppice/internal/testbed"
	"github.com/coppice/coppice/internal/testbed/minio"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	siteName            = "api.fleet.test"
	nodeTimeout         = 16 * time.Second
	certificateLifetime = 100 * time.Second
	// A node has room for one large session, or some sixty of the default size.
	nodeMemory, large = 8 * units.GiB, "5GiB"
)

var controlIDs, nodeIDs = []string{"control-0", "control-1"}, []string{"a", "b", "c"}

// testFleet is two control hosts and three nodes.
type testFleet struct {
	controls []*stack.Stack
	nodes    map[string]*node
	api      *client.Client
	redis    *testbed.RedisServer
	storage  map[string]any
	proxy    *minio.Proxy
	// began is when every service had its first certificate.
	began      time.Time
	heartbeats history.Heartbeats
}

// node is a host in a network namespace of its own, where it has its own copy of the site.
type node struct {
	*stack.Stack
	id, ip, link string
	// beats holds the times of the site's first and last request for /beat.
	beats [2]atomic.Int64
}

func newTestFleet(t *testing.T) *testFleet {
	proxy, err := store.NewProxy(hub)
	require.NoError(t, err)
	t.Cleanup(func() { _ = proxy.Close() })
	w := &testFleet{nodes: map[string]*node{}, redis: testbed.StartRedis(t), storage: newBucket(t), proxy: proxy}
	w.storage["settings"].(map[string]any)["endpoint"] = proxy.URL

	vault := testbed.Vault(t)
	var fleetAddresses []string
	for range 2 {
		control := newStack(t, stack.Options{Flags: []string{"--fleet", hub + ":0"}, Settings: map[string]any{
			"redis.url": w.redis.Settings().URL, "snapshotter.storage": w.storage,
			"credentials.vault":           map[string]any{"name": "hashicorp", "settings": vault},
			"scheduler.node_timeout":      stack.Scaled(nodeTimeout),
			"scheduler.default_size":      map[string]any{"cpus": 1, "memory": "128MiB", "disk": "2GiB"},
			"scheduler.default_snapshots": map[string]any{"disk_interval": "0s", "full_interval": "0s"},
			"fleet.certificate_lifetime":  certificateLifetime,
			"metrics.listen":              metricsSocket(t),

			"gateway.allow_networks": []string{"127.0.0.1/32"}, "credentials.key_check_interval": "1s", "credentials.revocation_time": stack.Scaled(45 * time.Second),
		}})
		require.NoError(t, control.Up())
		w.controls = append(w.controls, control)
		fleetAddresses = append(fleetAddresses, control.Config.Fleet.Listen)
	}
	w.api = w.connect(t, time.Minute)

	token := w.user(t).coppice("node", "token")
	for i, id := range nodeIDs {
		w.nodes[id] = w.newNode(t, id, i, "--join", strings.Join(fleetAddresses, ","), "--token", token)
	}
	// The first brings the template, which the others then need not.
	require.NoError(t, w.nodes["a"].Up())
	var others errgroup.Group
	others.Go(w.nodes["b"].Up)
	others.Go(w.nodes["c"].Up)
	require.NoError(t, others.Wait())
	w.began = time.Now()
	return w
}

func metricsSocket(t *testing.T) string { return "unix:" + filepath.Join(testbed.Dir(t), "metrics") }

// connect returns a client of both schedulers.
func (w *testFleet) connect(t *testing.T, retryFor time.Duration) *client.Client {
	access, err := client.StackConfig(w.controls[0].DataDir)
	require.NoError(t, err)
	access.Addr, access.RetryFor = w.controls[0].Config.Scheduler.Listen+","+w.controls[1].Config.Scheduler.Listen, stack.Scaled(retryFor)
	api, err := client.New(access)
	require.NoError(t, err)
	t.Cleanup(func() { _ = api.Close() })
	return api
}

// hosts are the control hosts and the nodes, by name.
func (w *testFleet) hosts() map[string]*stack.Stack {
	all := map[string]*stack.Stack{}
	for i, control := range w.controls {
		all[controlIDs[i]] = control
	}
	for id, n := range w.nodes {
		all[id] = n.Stack
	}
	return all
}

func (w *testFleet) newNode(t *testing.T, id string, number int, flags ...string) *node {
	n := &node{id: id, ip: fmt.Sprint("192.0.2.", 4*number+2), link: "to-" + id}
	holder := exec.Command("unshare", "--net", "sh", "-c", "ip link set lo up; echo ready; exec cat")
	hold, holdErr := holder.StdinPipe()
	output, outputErr := holder.StdoutPipe()
	require.NoError(t, errors.Join(holdErr, outputErr, holder.Start()))
	t.Cleanup(func() { _, _ = hold.Close(), holder.Wait() })
	_, err := bufio.NewReader(output).ReadString('\n')
	require.NoError(t, err)
	pid := strconv.Itoa(holder.Process.Pid)
	testbed.Run(t, "sh", "-ec", `
		ip link add "$1" type veth peer name uplink netns "$2"; ip address add "$3/30" dev "$1"; ip link set "$1" up
		nsenter --target "$2" --net sh -ec "ip address add $4/30 dev uplink; ip link set uplink up; ip route add $5 via $3"`,
		"sh", n.link, pid, fmt.Sprint("192.0.2.", 4*number+1), n.ip, hub)

	var system unix.Sysinfo_t
	require.NoError(t, unix.Sysinfo(&system))
	options := stack.Options{
		Wrapper: []string{"nsenter", "--target", pid, "--net"},
		Flags:   append(flags, "--node-id", id, "--listen", ":7422", "--volume-size", "16GiB"),
		Settings: map[string]any{
			"snapshotter.storage": w.storage, "node.pool_size": *poolSize, "metrics.listen": metricsSocket(t),
			"node.memory_overcommit": nodeMemory / float64(system.Totalram*uint64(system.Unit)),
		},
	}
	require.NoError(t, sandboxnet.InNamespace("/proc/"+pid+"/ns/net", func() error {
		local, err := site.Serve(siteName, t.TempDir(), n)
		if err != nil {
			return err
		}
		t.Cleanup(func() { _ = local.Close() })
		local.Connect(&options)
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err == nil {
			t.Cleanup(func() { _ = listener.Close() })
			options.Flags = append(options.Flags, "--egress-resolve", fmt.Sprint(heartbeatHost, ":", heartbeatPort, "=", listener.Addr()))
			go receiveHeartbeats(id, listener, &w.heartbeats)
		}
		return err
	}))
	n.Stack = newStack(t, options)
	return n
}

// ServeHTTP says which node it is on, and what it was sent, in a way that is not masked.
func (n *node) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.URL.Path == "/beat" {
		n.beats[0].CompareAndSwap(0, time.Now().UnixNano())
		n.beats[1].Store(time.Now().UnixNano())
	}
	fmt.Fprint(w, n.id, " ", digest(strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")))
}

func digest(text string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(text))) }

// partition cuts the node off from all but its own site, until heal is called.
func (n *node) partition(t *testing.T) (heal func()) {
	testbed.Run(t, "ip", "link", "set", n.link, "down")
	heal = func() { testbed.Run(t, "ip", "link", "set", n.link, "up") }
	t.Cleanup(heal)
	return heal
}

// freezes counts the sandboxes that the node has frozen because its lease had expired.
func (n *node) freezes() int { return strings.Count(n.Logs(1<<20), "freezing a sandbox") }

func (w *testFleet) user(t *testing.T) user { return newUser(t, w.controls[0], w.api) }

// run runs a test on a fleet whose nodes are all ready, and removes its sessions afterwards.
func (w *testFleet) run(t *testing.T, name string, test func(*testing.T, *testFleet, user)) {
	t.Run(name, func(t *testing.T) {
		u := w.user(t)
		w.awaitReady(u)
		t.Cleanup(func() {
			u := w.user(t) // a campaign outlasts the first one's patience
			w.proxy.Hook(nil)
			all, err := client.Collect(u.ListSessions(u.ctx, nil))
			assert.NoError(t, err)
			var removals sync.WaitGroup
			for _, s := range all {
				removals.Go(func() { u.remove(s.GetId()) })
			}
			removals.Wait()
			for id := range w.nodes {
				_, _ = u.Nodes.UndrainNode(u.ctx, &v1.UndrainNodeRequest{Node: id})
			}
		})
		test(t, w, u)
	})
}

// awaitReady waits until both schedulers have every node ready and empty.
func (w *testFleet) awaitReady(u user) {
	eventually(u.t, func(c *assert.CollectT) {
		for _, control := range w.controls {
			nodes, err := client.Collect(control.ListNodes(u.ctx, nil))
			require.NoError(c, err)
			require.Len(c, nodes, len(w.nodes))
			for _, n := range nodes {
				assert.True(c, n.GetReady() && !n.GetDraining() && n.GetSandboxes() == 0, "%v", n)
			}
		}
	})
}

// on runs do while only one node takes sandboxes.
func (w *testFleet) on(u user, id string, do func()) {
	others := slices.DeleteFunc(slices.Collect(maps.Keys(w.nodes)), func(other string) bool { return other == id })
	var drains errgroup.Group
	for _, other := range others {
		drains.Go(func() error {
			_, err := u.Nodes.DrainNode(u.ctx, &v1.DrainNodeRequest{Node: other})
			return err
		})
	}
	require.NoError(u.t, drains.Wait())
	do()
	for _, other := range others {
		u.coppice("node", "undrain", other)
	}
}

// live names the nodes on which the host shows a session's sandbox that is meant to run.
func (w *testFleet) live(id string) (nodes []string) {
	for _, name := range slices.Sorted(maps.Keys(w.nodes)) {
		found, _ := w.nodes[name].SandboxesOf(id)
		for _, one := range found {
			if one.Running && len(one.PIDs) > 0 {
				nodes = append(nodes, name)
			}
		}
	}
	return nodes
}
