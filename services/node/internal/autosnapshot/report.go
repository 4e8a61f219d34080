package autosnapshot

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/internal/rpc"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
)

const (
	// reportEvery is the least time between reports. A tick that follows a quiet period is
	// reported at once.
	reportEvery   = time.Second
	reportTimeout = 10 * time.Second
	// sandboxesPerBatch bounds the size of a request, and of the scheduler's writes.
	sandboxesPerBatch = 256
)

// reportLoop sends the outbox to the schedulers until ctx ends.
func (s *Service) reportLoop(ctx context.Context, fleet nodev1.FleetServiceClient) {
	for ctx.Err() == nil {
		if len(s.outbox.sandboxes()) == 0 {
			select {
			case <-s.outbox.ready:
			case <-ctx.Done():
			}
		}
		for batch := range slices.Chunk(s.outbox.sandboxes(), sandboxesPerBatch) {
			if err := s.report(ctx, fleet, batch); err != nil {
				// The heartbeat already warns about an unreachable scheduler.
				slog.Debug("could not report ticks", "error", err)
				break
			}
		}
		_ = rpc.Sleep(ctx, reportEvery)
	}
}

// report sends one batch. It has all the finished ticks of each of its sandboxes, so a scheduler
// never sees a tick without the earlier ones.
func (s *Service) report(ctx context.Context, fleet nodev1.FleetServiceClient, sandboxes []sandboxKey) error {
	request, sent := &nodev1.ReportTicksRequest{Node: s.nodeID}, map[string]entry{}
	for _, key := range sandboxes {
		finished := slices.DeleteFunc(slices.Clone(s.outbox.of(key)), func(e entry) bool { return !e.finished })
		for _, e := range finished {
			sent[e.snapshotID()] = e
		}
		if ticks := s.describe(finished); len(ticks) > 0 {
			request.Sandboxes = append(request.Sandboxes, &nodev1.SandboxTicks{Ref: key.ref(), Ticks: ticks})
		}
	}
	if len(request.GetSandboxes()) == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, reportTimeout)
	defer cancel()
	response, err := fleet.ReportTicks(ctx, request)
	for _, id := range response.GetRecordedIds() {
		if e, ok := sent[id]; ok {
			s.outbox.remove(e)
		}
	}
	for _, id := range response.GetRejectedIds() {
		if e, ok := sent[id]; ok {
			s.discard(e)
		}
	}
	return err
}

// discard removes a rejected tick. If that fails, it is reported and rejected again.
func (s *Service) discard(e entry) {
	if e.failure == "" {
		if err := s.node.discard(e.sandbox.ref(), e.snapshotID()); err != nil {
			slog.Warn("could not remove the snapshot of a rejected tick", "session", e.sandbox.sessionID, "error", err)
			return
		}
	}
	s.outbox.remove(e)
}

// describe converts entries to ticks. It reads each snapshot's description from the volume, so
// it includes a snapshot from the moment that exists, and never one that was removed.
func (s *Service) describe(entries []entry) (ticks []*nodev1.Tick) {
	for _, e := range entries {
		tick := &nodev1.Tick{Sequence: e.sequence, Full: e.full, Failure: e.failure, Duration: durationpb.New(e.duration)}
		if e.failure != "" {
			ticks = append(ticks, tick)
			continue
		}
		switch info, err := s.node.info(e.sandbox.ref(), e.snapshotID()); {
		case err == nil:
			tick.Info, tick.Full = info, len(info.GetCompatibility()) > 0
			ticks = append(ticks, tick)
		case !e.finished:
		case errors.Is(err, fs.ErrNotExist):
			// The node died while taking it, or it was deleted with its session.
			s.outbox.remove(e)
		default:
			tick.Failure = "read the snapshot's description: " + err.Error()
			ticks = append(ticks, tick)
		}
	}
	return ticks
}
