package rig

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/prometheus/procfs"

	"github.com/coppice/coppice/bench/report"
	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/rpc"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// PoolSize is the number of warm sandboxes of the built-in template.
const PoolSize = 10

// Node asks the node itself, since its reports lag.
func (b *Bench) Node() (*v1.Node, error) {
	conn, err := rpc.Dial(b.Config.Node.Listen)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	now, err := nodev1.NewSandboxServiceClient(conn).GetStatus(b.Ctx, &nodev1.GetStatusRequest{})
	return now.GetStatus().GetNode(), err
}

// AwaitPool waits until the warm pool has refilled after all the creates so far.
func (b *Bench) AwaitPool() error { return b.AwaitWarm(b.Config.Node.PoolSize) }

// AwaitWarm waits until the node has at least that many warm sandboxes.
func (b *Bench) AwaitWarm(count int) error {
	return stack.Eventually(b.Ctx, time.Minute, func() error {
		node, err := b.Node()
		if err == nil && int(node.GetWarmSandboxes()) < count {
			err = fmt.Errorf("the warm pool did not fill: %v", node)
		}
		return err
	})
}

// AwaitQuiet waits until no other process has run for a while. It is for a pool that follows
// demand, whose size is not known.
func (b *Bench) AwaitQuiet() error {
	// The pool starts to refill 50 ms after a start.
	const quiet, patience, mostBusy = 70 * time.Millisecond, time.Minute, 3
	proc, err := procfs.NewDefaultFS()
	busy, since := 0, time.Now()
	for began := since; err == nil && time.Since(since) < quiet; err = cmp.Or(err, rpc.Sleep(b.Ctx, 2*time.Millisecond)) {
		var host procfs.Stat
		if host, err = proc.Stat(); host.ProcessesRunning > 1 {
			busy++
		}
		if busy > mostBusy {
			busy, since = 0, time.Now()
		}
		if time.Since(began) > patience {
			return errors.New("the machine is not idle")
		}
	}
	return err
}

// CountPoolUse is the node's own count of how the pool served what do created.
func (b *Bench) CountPoolUse(do func() error) (report.PoolUse, error) {
	before, err := b.Node()
	if err == nil {
		err = do()
	}
	if err != nil {
		return report.PoolUse{}, err
	}
	after, err := b.Node()
	return report.PoolUse{Hits: after.GetPoolHits() - before.GetPoolHits(), Misses: after.GetPoolMisses() - before.GetPoolMisses()}, err
}
