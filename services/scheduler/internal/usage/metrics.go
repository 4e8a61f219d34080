package usage

import (
	"context"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/coppice/coppice/internal/telemetry"
)

const (
	// readTime leaves a scrape the time to give the other metrics.
	readTime = 3 * time.Second
	readers  = 8
)

// Describe gives each organisation's totals, which are the same from every scheduler.
func (b Book) Describe(scrape telemetry.Scrape) {
	ctx, cancel := context.WithTimeout(context.Background(), readTime)
	defer cancel()
	orgs, err := b.Store.Organisations(ctx)
	var group errgroup.Group
	group.SetLimit(readers)
	for _, org := range orgs {
		group.Go(func() error { return b.describe(ctx, scrape, org) })
	}
	scrape.Put("database_up", "Whether Redis answered the scheduler.", telemetry.BoolValue(group.Wait() == nil && err == nil))
}

func (b Book) describe(ctx context.Context, scrape telemetry.Scrape, org string) error {
	total, err := b.Store.TotalUsage(ctx, org)
	if err != nil {
		return err
	}
	used, err := b.Store.Used(ctx, org, "")
	if err != nil {
		return err
	}
	put := func(name, help string, value float64) { scrape.Put(name, help, value, "organisation", org) }
	put("usage_cpu_seconds_total", "The processor time that the organisation's sandboxes have taken.", total.GetCpuSeconds())
	put("usage_memory_byte_seconds_total", "The memory that they were given, times how long they had it.", total.GetMemoryByteSeconds())
	put("usage_stored_bytes", "What its snapshots and templates take in storage.", float64(total.GetStoredBytes()))
	put("sessions", "Its sessions, in any state.", float64(used.GetSessions()))
	put("awake_sessions", "Those that are not suspended or failed.", float64(used.GetAwakeSessions()))
	return nil
}
