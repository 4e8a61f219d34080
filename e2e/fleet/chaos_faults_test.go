package fleet

import (
	"context"
	"errors"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/testbed/minio"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// fault injects a failure, and returns once it is repaired. Several run at once, but only one on each target.
type fault struct {
	name string
	// targets are what it can be applied to.
	targets []string
	inject  func(c *campaign, target string, random *rand.Rand)
}

var faults = []weighted[fault]{
	{4, fault{"killed a control host's service", controlIDs, killOneOf("scheduler", "scheduler", "scheduler", "credentials", "snapshotter", "edge")}},
	{5, fault{"killed a node's service", nodeIDs, killOneOf("node", "node", "snapshotter", "gateway")}},
	{1, fault{"killed a plugin", controlIDs, killOneOf("storage", "vault")}},
	{3, fault{"killed a plugin", nodeIDs, killOneOf("isolation", "isolation", "storage")}},
	{4, fault{"killed a sandbox", nodeIDs, (*campaign).killSandbox}},
	{2, fault{"restarted Redis", []string{"redis"}, (*campaign).restartRedis}},
	{2, fault{"cut a link", nodeIDs, (*campaign).cutLink}},
	{1, fault{"failed the object store", []string{"storage"}, breakStorage(1, minio.Fail)}},
	{1, fault{"corrupted transfers", []string{"storage"}, breakStorage(0.2, minio.Fail, minio.Truncate, minio.Corrupt, minio.LoseAnswer)}},
	{2, fault{"filled a disk", nodeIDs, (*campaign).fillDisk}},
	{1, fault{"drained a node", nodeIDs, (*campaign).drainNode}},
}

var diskLoss = fault{"lost a node's disk", nodeIDs, (*campaign).loseDisk}

// injectFaults starts a fault every few seconds, and returns when the last is healed.
func (c *campaign) injectFaults(random *rand.Rand, end time.Time) {
	var underWay sync.WaitGroup
	defer underWay.Wait()
	var busy sync.Map
	// A full round loses one disk. That takes too long for a short one.
	lossDue, lossTime := time.Until(end) > roundTime/2, time.Now().Add(upTo(random, roundTime/2))
	for time.Sleep(upTo(random, 8*time.Second)); time.Now().Before(end) && !c.t.Failed(); time.Sleep(upTo(random, 8*time.Second)) {
		f, own := draw(random, faults), rand.New(rand.NewPCG(random.Uint64(), 0))
		if lossDue && time.Now().After(lossTime) {
			f = diskLoss
		}
		target := oneOf(own, f.targets)
		if _, taken := busy.LoadOrStore(target, true); taken {
			continue
		}
		lossDue = lossDue && f.name != diskLoss.name
		c.count("faults: " + f.name)
		underWay.Go(func() {
			defer busy.Delete(target)
			began := time.Now()
			f.inject(c, target, own)
			c.t.Log(began.Format("15:04:05.000"), f.name+":", target, time.Since(began).Round(time.Second))
		})
	}
}

func upTo(random *rand.Rand, most time.Duration) time.Duration {
	return time.Duration(random.Int64N(int64(most)))
}

const missed = "kills that found nothing running"

func killOneOf(parts ...string) func(*campaign, string, *rand.Rand) {
	return func(c *campaign, host string, random *rand.Rand) {
		if part := oneOf(random, parts); c.hosts()[host].Runs(part) {
			c.t.Log("killing", part, "on", host)
			_ = c.hosts()[host].Signal(c.ctx, part, syscall.SIGKILL) // it may have just ended with its service
		} else {
			c.count(missed)
		}
	}
}

func (c *campaign) killSandbox(id string, random *rand.Rand) {
	all, _ := c.nodes[id].Sandboxes()
	if all = slices.DeleteFunc(all, func(one stack.Sandbox) bool { return len(one.PIDs) == 0 }); len(all) > 0 {
		victim := oneOf(random, all)
		c.mu.Lock()
		c.killedOn[victim.SessionID] = id
		c.mu.Unlock()
		for _, pid := range victim.PIDs {
			_ = syscall.Kill(pid, syscall.SIGKILL)
		}
	} else {
		c.count(missed)
	}
}

func (c *campaign) restartRedis(_ string, random *rand.Rand) {
	c.redis.Kill()
	time.Sleep(upTo(random, 4*time.Second))
	c.redis.Start()
}

// cutLink outlasts the node's lease about half of the time.
func (c *campaign) cutLink(id string, random *rand.Rand) {
	defer c.markAtRisk(id)()
	defer c.nodes[id].partition(c.t)()
	time.Sleep(upTo(random, stack.Scaled(2*nodeTimeout)))
}

func breakStorage(share float64, ways ...minio.Fault) func(*campaign, string, *rand.Rand) {
	return func(c *campaign, _ string, random *rand.Rand) {
		// Half a minute is longer than the snapshotter goes on retrying.
		lasts := upTo(random, 30*time.Second)
		var mu sync.Mutex
		c.proxy.Hook(func(minio.Request) minio.Fault {
			mu.Lock()
			defer mu.Unlock()
			if random.Float64() >= share {
				return minio.None
			}
			return oneOf(random, ways)
		})
		time.Sleep(lasts)
		c.proxy.Hook(nil)
		c.proxy.Drain()
	}
}

// fillDisk leaves less than the floor at which writers are paused.
func (c *campaign) fillDisk(id string, random *rand.Rand) {
	const left = 400 * units.MiB
	defer c.markAtRisk(id)()
	filler, err := os.Create(c.nodes[id].Volume("filler"))
	require.NoError(c.t, err)
	defer func() { assert.NoError(c.t, errors.Join(filler.Close(), os.Remove(filler.Name()))) }()
	// btrfs's free space is an estimate, which gets better as it fills, and counts only what is synced.
	for size, step := int64(0), int64(left); step >= units.MiB; size += step {
		var space unix.Statfs_t
		require.NoError(c.t, unix.Fstatfs(int(filler.Fd()), &space))
		step = (int64(space.Bavail)*space.Bsize - left) / 4
		if step <= 0 {
			break
		}
		err := unix.Fallocate(int(filler.Fd()), 0, size, step)
		if errors.Is(err, unix.ENOSPC) {
			require.NoError(c.t, filler.Truncate(max(0, size-left)))
			break
		}
		require.NoError(c.t, errors.Join(err, unix.Syncfs(int(filler.Fd()))))
	}
	time.Sleep(upTo(random, 25*time.Second))
}

func (c *campaign) drainNode(id string, _ *rand.Rand) {
	ctx, cancel := context.WithTimeout(c.ctx, 30*time.Second)
	defer cancel()
	_, _ = c.Nodes.DrainNode(ctx, &v1.DrainNodeRequest{Node: id}) // other faults may fail it
	_, err := c.Nodes.UndrainNode(c.ctx, &v1.UndrainNodeRequest{Node: id})
	assert.NoError(c.t, err)
}

// loseDisk replaces a node by an empty host.
func (c *campaign) loseDisk(id string, _ *rand.Rand) {
	defer c.markAtRisk(id)()
	n := c.nodes[id]
	heal := n.partition(c.t)
	// No new snapshot may appear between listing the disk's contents and wiping it.
	time.Sleep(stack.Scaled(nodeTimeout))
	snapshots, _ := filepath.Glob(n.Volume("snapshots", "*", "*"))
	sandboxes, err := n.Sandboxes()
	require.NoError(c.t, err)
	lost := map[string]bool{}
	for _, path := range snapshots {
		lost[filepath.Base(path)] = true
	}
	for _, one := range sandboxes {
		lost[one.SessionID] = true
	}
	c.mu.Lock()
	maps.Copy(c.wiped, lost)
	c.mu.Unlock()

	require.NoError(c.t, errors.Join(n.Down("--force"), os.RemoveAll(n.DataDir)))
	heal()
	require.NoError(c.t, stack.Eventually(c.ctx, answerTime, n.Up))
}
