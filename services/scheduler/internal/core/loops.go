package core

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/services/scheduler/internal/perorg"
)

const loopInterval = time.Second

// Run runs the background loops until ctx ends.
func (c *Core) Run(ctx context.Context) {
	var loops sync.WaitGroup
	unlessRevoked := c.Revocations.UnlessRevoked
	for name, pass := range map[string]func(context.Context, string) error{
		"take operations over":         c.Runner.TakeOver,
		"remove snapshots":             c.Garbage.Collect,
		"expire leases":                c.Sessions.LeaseExpirer(),
		"process deadlines":            c.Reconciler.ProcessDeadlines,
		"prune histories":              unlessRevoked(c.Snapshots.PruneDue),
		"prune under disk pressure":    unlessRevoked(c.Snapshots.DiskPressurePruner()),
		"upload snapshots":             unlessRevoked(c.Snapshots.UploadDue),
		"update records in the bucket": unlessRevoked(c.Snapshots.PersistRecords),
	} {
		loops.Go(func() {
			perorg.Loop{Doing: name, Every: loopInterval, List: c.store.Organisations, Pass: pass}.Run(ctx)
		})
	}
	loops.Go(func() {
		perorg.Loop{Doing: "follow own keys", Every: loopInterval, List: c.store.OwnKeys().Organisations, Pass: c.Revocations.Reconcile}.Run(ctx)
	})
	for name, pass := range map[string]func(context.Context) error{"renew the scheduler's lease": c.renewLease, "check the nodes": c.Reconciler.CheckNodes} {
		loops.Go(func() {
			for ctx.Err() == nil {
				if err := pass(ctx); err != nil && ctx.Err() == nil {
					slog.Warn("could not "+name, "error", err)
				}
				_ = rpc.Sleep(ctx, loopInterval)
			}
		})
	}
	loops.Wait()
}

// renewLease also tells the fleet that Redis accepts writes, so that a node's silence is its own fault.
func (c *Core) renewLease(ctx context.Context) error {
	err := c.Runner.RenewLease(ctx)
	if err == nil {
		c.fleet.NoteDatabaseWrite()
	}
	return err
}
