package heartbeat

import (
	"context"
	"log/slog"
	"slices"
	"time"

	"github.com/coppice/coppice/internal/rpc"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
)

const (
	maxReadings = 4096
	// The final readings of ended sandboxes exist only in memory, so they are sent more often
	// than the others, and once more when the service stops.
	finalReadingsInterval = time.Second
)

// ReportUsage sends the sandboxes' usage readings to the schedulers until ctx ends.
func (r *Reporter) ReportUsage(ctx context.Context, interval time.Duration) {
	for lastSent := time.Now(); rpc.Sleep(ctx, min(interval, finalReadingsInterval)) == nil; {
		err := r.Host.FinalReadings.Deliver(maxReadings, func(readings []*nodev1.Reading) error {
			if time.Since(lastSent) >= interval {
				lastSent, readings = time.Now(), append(r.currentReadings(), readings...)
			}
			return r.sendReadings(ctx, reportTimeout, readings)
		})
		if err != nil {
			// Readings are cumulative, so nothing is lost. Run warns about an unreachable scheduler.
			slog.Debug("could not report usage", "error", err)
		}
	}
	_ = r.Host.FinalReadings.Deliver(maxReadings, func(readings []*nodev1.Reading) error {
		return r.sendReadings(context.WithoutCancel(ctx), finalReadingsInterval, readings)
	})
}

func (r *Reporter) sendReadings(ctx context.Context, timeout time.Duration, readings []*nodev1.Reading) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	for batch := range slices.Chunk(readings, maxReadings) {
		if _, err := r.Fleet.ReportUsage(ctx, &nodev1.ReportUsageRequest{Node: r.Host.Config.ID, Readings: batch}); err != nil {
			return err
		}
	}
	return nil
}

func (r *Reporter) currentReadings() (readings []*nodev1.Reading) {
	for _, sb := range r.Registry.All() {
		if reading := sb.Reading(); reading != nil {
			readings = append(readings, reading)
		}
	}
	return readings
}
