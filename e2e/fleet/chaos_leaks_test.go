package fleet

import (
	"context"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/e2e/stack"
)

// spareGoroutines allows for the connections that a service keeps once it has used them.
const spareGoroutines = 40

// requireNoLeaks looks at a fleet that has no session while it still runs, since `down` reaps.
func (c *campaign) requireNoLeaks(goroutines, programs map[string]int) {
	// A snapshotter that was killed holds up the collection of garbage for two minutes.
	patience := stack.Scaled(5 * time.Minute)
	if *chaosTime < roundTime {
		c.dropLeases()
	}
	require.NoError(c.t, c.redis.ConfigSet(c.ctx, "rdbcompression", "no").Err())
	require.EventuallyWithT(c.t, func(t *assert.CollectT) {
		for _, n := range c.nodes {
			n.assertEmpty(t)
		}
		for _, prefix := range []string{"images/org-default/", "packs/org-default/", "claims/", "leases/"} {
			assert.Empty(t, objects(t, c.storage, prefix))
		}
		assert.Empty(t, c.keysWithSessions(t))
		for service, count := range c.goroutines(t) {
			assert.LessOrEqual(t, count, goroutines[service]+spareGoroutines, "goroutines of %s", service)
		}
		// A plugin that was killed starts again only at its next call.
		for program, count := range c.programs(t) {
			assert.LessOrEqual(t, count, programs[program], "processes of %s", program)
		}
	}, patience, time.Second)
}

// dropLeases removes the leases of killed uploads, so that a short run need not wait for them to expire.
func (c *campaign) dropLeases() {
	bucket := c.storage["settings"].(map[string]any)["bucket"].(string)
	for key := range objects(c.t, c.storage, "leases/") {
		_, err := store.Client.DeleteObject(c.ctx, &s3.DeleteObjectInput{Bucket: &bucket, Key: &key})
		require.NoError(c.t, err)
	}
}

// assertEmpty allows a node nothing but its warm sandboxes and their base.
func (n *node) assertEmpty(t *assert.CollectT) {
	sandboxes, err := n.Sandboxes()
	require.NoError(t, err)
	assert.LessOrEqual(t, len(sandboxes), *poolSize, "sandboxes on %s", n.id)
	var warm []string
	for _, one := range sandboxes {
		assert.Empty(t, one.SessionID, "a sandbox on %s", n.id)
		warm = append(warm, one.ID)
	}

	// Every process, mount, namespace, loop device and control group of a sandbox has its id.
	traces, err := n.Leftovers()
	require.NoError(t, err)
	subvolumes, err := exec.Command("btrfs", "subvolume", "list", n.Volume()).Output()
	require.NoError(t, err)
	traces = slices.AppendSeq(traces, strings.Lines(string(subvolumes)))
	for _, pattern := range []string{
		n.Config.Node.RunDir + "/*", n.Volume("drivers", "*", "*"), "/sys/fs/cgroup/*/" + n.Config.Node.Cgroup + "/*", "/sys/fs/cgroup/" + n.Config.Node.Cgroup + "/*",
	} {
		paths, _ := filepath.Glob(pattern)
		traces = append(traces, paths...)
	}
	for _, trace := range traces {
		for _, id := range sandboxID.FindAllString(trace, -1) {
			assert.Contains(t, warm, id, trace)
		}
	}
	for _, dir := range []string{"snapshots", "copies", "staging", "lost"} {
		left, _ := os.ReadDir(n.Volume(dir))
		assert.Empty(t, left, "%s on %s", dir, n.id)
	}
}

var sandboxID = regexp.MustCompile(`sbx[0-9a-z]{17}`)

// keysWithSessions lists the lasting keys of Redis that name a session, but for the logs.
func (c *campaign) keysWithSessions(t *assert.CollectT) (found []string) {
	keys, err := c.redis.Keys(c.ctx, "*").Result()
	require.NoError(t, err)
	for _, key := range keys {
		if strings.HasSuffix(key, ":events") || strings.HasSuffix(key, ":audit-log") || c.redis.TTL(c.ctx, key).Val() >= 0 {
			continue
		}
		text := key + c.redis.Dump(c.ctx, key).Val()
		if i := slices.IndexFunc(c.ids, func(id string) bool { return strings.Contains(text, id) }); i >= 0 {
			found = append(found, key+" has "+c.ids[i])
		}
	}
	return found
}

var programName = regexp.MustCompile(`^process \d+: \S*/(coppice-[a-z0-9-]+) `)

// programs counts the processes of each service and plugin on each host, orphans too.
func (w *testFleet) programs(t require.TestingT) map[string]int {
	counts := map[string]int{}
	for name, host := range w.hosts() {
		_, err := host.PID(context.Background(), "supervisor") // It notes all that descend from that.
		require.NoError(t, err)
		traces, err := host.Leftovers()
		require.NoError(t, err)
		for _, trace := range traces {
			if found := programName.FindStringSubmatch(trace); found != nil {
				counts[name+" "+found[1]]++
			}
		}
	}
	require.NotEmpty(t, counts)
	return counts
}

var goroutineCount = regexp.MustCompile(`(?m)^go_goroutines\{.*service="(\w+)".*\} (\d+)$`)

// goroutines counts those of each service on each host.
func (w *testFleet) goroutines(t require.TestingT) map[string]int {
	counts := map[string]int{}
	for name, host := range w.hosts() {
		scraper := http.Client{Transport: &http.Transport{DisableKeepAlives: true, DialContext: func(context.Context, string, string) (net.Conn, error) {
			return net.Dial("unix", strings.TrimPrefix(host.Config.Metrics.Listen, "unix:"))
		}}}
		response, err := scraper.Get("http://localhost/metrics")
		require.NoError(t, err)
		text, err := io.ReadAll(response.Body)
		_ = response.Body.Close()
		require.NoError(t, err)
		series := goroutineCount.FindAllStringSubmatch(string(text), -1)
		require.NotEmpty(t, series, name)
		for _, one := range series {
			counts[name+" "+one[1]], _ = strconv.Atoi(one[2])
		}
	}
	return counts
}
