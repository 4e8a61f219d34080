package core

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/services/scheduler/internal/perorg"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

const loopInterval = time.Second

// Run runs the background loops until ctx ends. They find their work in the store's queues, so
// the store must be listening.
func (c *Core) Run(ctx context.Context) {
	var loops sync.WaitGroup
	queues, unlessRevoked := c.store.Queues, c.Revocations.UnlessRevoked
	for _, loop := range []perorg.Loop{
		{Doing: "take operations over", List: queues.Operations.Due, Pass: c.Runner.TakeOver},
		{Doing: "remove snapshots", List: c.withGarbage, Pass: c.Garbage.Collect},
		{Doing: "expire leases", List: queues.Leases.Due, Pass: c.Sessions.LeaseExpirer()},
		{Doing: "process deadlines", List: queues.Sessions.Due, Pass: c.Reconciler.ProcessDeadlines},
		{Doing: "delete expired templates", List: queues.Templates.Due, Pass: c.expireTemplates},
		{Doing: "prune histories", List: queues.Sessions.Due, Pass: unlessRevoked(c.Snapshots.PruneDue)},
		{Doing: "prune under disk pressure", List: c.prunableUnderPressure, Pass: unlessRevoked(c.Snapshots.DiskPressurePruner())},
		{Doing: "upload snapshots", List: queues.Sessions.Due, Pass: unlessRevoked(c.Snapshots.UploadDue)},
		{Doing: "update records in the bucket", List: queues.BucketRecords.Due, Pass: unlessRevoked(c.Snapshots.PersistRecords)},
	} {
		loop.Every = loopInterval
		loops.Go(func() { loop.Run(ctx) })
	}
	loops.Go(func() {
		perorg.Loop{Doing: "follow own keys", Every: loopInterval, List: c.Revocations.Organisations, Pass: c.Revocations.Reconcile}.Run(ctx)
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
	loops.Go(func() { c.store.Migrate(ctx) })
	loops.Wait()
}

// withGarbage lists the organisations with snapshots that can be removed now.
func (c *Core) withGarbage(context.Context) ([]string, error) {
	return c.store.Queues.Garbage.Organisations(append(c.fleet.LiveNodes(), store.InStorage)...), nil
}

// prunableUnderPressure lists, while a node is short of space, the organisations with any work
// scheduled. A session whose history can still be pruned always has some.
func (c *Core) prunableUnderPressure(context.Context) ([]string, error) {
	if len(c.fleet.UnderDiskPressure()) == 0 {
		return nil, nil
	}
	return c.store.Queues.Sessions.Before(store.Never), nil
}

// renewLease also tells the fleet that Redis accepts writes, so that a node's silence is its own fault.
func (c *Core) renewLease(ctx context.Context) error {
	err := c.Runner.RenewLease(ctx)
	if err == nil {
		c.fleet.NoteDatabaseWrite()
	}
	return err
}

func (c *Core) expireTemplates(ctx context.Context, org string) error {
	return c.Templates.DeleteExpired(ctx, org, time.Now())
}
