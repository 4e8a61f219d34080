package rig

import (
	"fmt"
	"time"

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
