package usage

import (
	"context"
	"time"

	"github.com/coppice/coppice/internal/telemetry"
)

// pingTimeout leaves a scrape enough time for the other metrics.
const pingTimeout = 3 * time.Second

// Describe adds each organisation's totals to a scrape. Every scheduler reports the same values.
func (tr Tracker) Describe(scrape telemetry.Scrape) {
	ctx, cancel := context.WithTimeout(context.Background(), pingTimeout)
	defer cancel()
	scrape.Put("database_up", "Whether Redis answered the scheduler.", telemetry.BoolValue(tr.store.Ping(ctx) == nil))
	for org, total := range tr.totals.All() {
		put := func(name, help string, value float64) { scrape.Put(name, help, value, "organisation", org) }
		put("usage_cpu_seconds_total", "Processor time used by the organisation's sandboxes.", total.Usage.GetCpuSeconds())
		put("usage_memory_byte_seconds_total", "Memory allocated to the organisation's sandboxes, multiplied by time.", total.Usage.GetMemoryByteSeconds())
		put("usage_stored_bytes", "Storage used by the organisation's snapshots and templates.", float64(total.Usage.GetStoredBytes()))
		put("sessions", "The organisation's sessions, in any state.", float64(total.Held.GetSessions()))
		put("awake_sessions", "The organisation's sessions that are not suspended or failed.", float64(total.Held.GetAwakeSessions()))
	}
}
