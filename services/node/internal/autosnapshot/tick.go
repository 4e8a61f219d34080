package autosnapshot

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/uptime"
	"github.com/coppice/coppice/services/node/internal/sandbox"
)

// maxUnreported is how many ticks of a sandbox may wait for a scheduler before its ticks stop.
// Only schedulers thin history, so without a limit an outage would fill the volume.
const maxUnreported = 4

// tick takes a snapshot of a sandbox, if that has changed, and puts the result in the outbox.
func (s *Service) tick(ctx context.Context, key sandboxKey, full bool) outcome {
	if len(s.outbox.of(key)) >= maxUnreported {
		return postponed
	}
	if !s.node.changed(key.ref(), full) {
		return upToDate
	}
	// The host's uptime never goes back during a sandbox's life, even if the node restarts.
	e, began := entry{sandbox: key, sequence: uint64(uptime.Now()), full: full}, time.Now()
	err := s.outbox.begin(e)
	if err == nil {
		err = s.node.capture(ctx, key.ref(), e.snapshotID(), full)
	}
	e.duration = time.Since(began)
	if err == nil {
		s.outbox.finish(e)
		return upToDate
	}
	if _, infoErr := s.node.info(key.ref(), e.snapshotID()); infoErr == nil {
		// The error came after the snapshot had appeared, so Unreported may have returned it.
		s.outbox.finish(e)
		return failed
	}
	if errors.Is(err, sandbox.ErrTickPostponed) {
		s.outbox.remove(e)
		return postponed
	}
	slog.Warn("a scheduled snapshot failed", "session", key.sessionID, "full", full, "error", err)
	e.failure = status.Convert(err).Message()
	s.outbox.finish(e)
	return failed
}
