package usage

import (
	"context"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/coppice/coppice/internal/telemetry"
)

const (
	// readTimeout leaves a scrape enough time for the other metrics.
	readTimeout     = 3 * time.Second
	concurrentReads = 8
)

// Describe adds each organisation's totals to a scrape. Every scheduler reports the same values.
func (tr Tracker) Describe(scrape telemetry.Scrape) {
	ctx, cancel := context.WithTimeout(context.Background(), readTimeout)
	defer cancel()
	orgs, err := tr.Store.Organisations(ctx)
	var group errgroup.Group
	group.SetLimit(concurrentReads)
	for _, org := range orgs {
		group.Go(func() error { return tr.describe(ctx, scrape, org) })
	}
	scrape.Put("database_up", "Whether Redis answered the scheduler.", telemetry.BoolValue(group.Wait() == nil && err == nil))
}

func (tr Tracker) describe(ctx context.Context, scrape telemetry.Scrape, org string) error {
	total, err := tr.Store.TotalUsage(ctx, org)
	if err != nil {
		return err
	}
	used, err := tr.Store.Used(ctx, org, "")
	if err != nil {
		return err
	}
	put := func(name, help string, value float64) { scrape.Put(name, help, value, "organisation", org) }
	put("usage_cpu_seconds_total", "Processor time used by the organisation's sandboxes.", total.GetCpuSeconds())
	put("usage_memory_byte_seconds_total", "Memory allocated to the organisation's sandboxes, multiplied by time.", total.GetMemoryByteSeconds())
	put("usage_stored_bytes", "Storage used by the organisation's snapshots and templates.", float64(total.GetStoredBytes()))
	put("sessions", "The organisation's sessions, in any state.", float64(used.GetSessions()))
	put("awake_sessions", "The organisation's sessions that are not suspended or failed.", float64(used.GetAwakeSessions()))
	return nil
}
