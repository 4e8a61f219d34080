package server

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
	// Last readings are only in memory, so they go sooner, and once more as the node stops.
	lastReadingsEvery = time.Second
)

// ReportUsage sends the sandboxes' readings to the schedulers until ctx ends.
func (s *Server) ReportUsage(ctx context.Context, fleet nodev1.FleetServiceClient, interval time.Duration) {
	send := func(ctx context.Context, limit time.Duration, readings []*nodev1.Reading) error {
		ctx, cancel := context.WithTimeout(ctx, limit)
		defer cancel()
		for batch := range slices.Chunk(readings, maxReadings) {
			if _, err := fleet.ReportUsage(ctx, &nodev1.ReportUsageRequest{Node: s.host.Config.ID, Readings: batch}); err != nil {
				return err
			}
		}
		return nil
	}
	for sent := time.Now(); rpc.Sleep(ctx, min(interval, lastReadingsEvery)) == nil; {
		err := s.host.LastReadings.Deliver(maxReadings, func(last []*nodev1.Reading) error {
			if time.Since(sent) >= interval {
				sent, last = time.Now(), append(s.readings(), last...)
			}
			return send(ctx, reportTimeout, last)
		})
		if err != nil {
			// The next readings make up for these, and Report complains of a scheduler that is away.
			slog.Debug("could not report usage", "error", err)
		}
	}
	_ = s.host.LastReadings.Deliver(maxReadings, func(last []*nodev1.Reading) error {
		return send(context.WithoutCancel(ctx), lastReadingsEvery, last)
	})
}

func (s *Server) readings() (readings []*nodev1.Reading) {
	for _, one := range s.roster.all() {
		if reading := one.Reading(); reading != nil {
			readings = append(readings, reading)
		}
	}
	return readings
}
