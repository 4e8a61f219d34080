package lifecycle

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/coppice/coppice/internal/telemetry"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// These are operations of their own to an operator.
const tick, fork = "tick", "fork"

var (
	operationCount = telemetry.NewCounter("operations_total", "Operations on sessions that have ended.", "operation", "outcome")
	operationTimes = telemetry.NewLatency("operation_duration_seconds", "How long the operations that were done took.", "operation")
	stepTimes      = telemetry.NewLatency("operation_step_duration_seconds", "How long their steps took.", "operation", "step")
	pauseTimes     = telemetry.NewLatency("snapshot_pause_seconds", "How long full snapshots paused running sessions.")
)

// A series that began at one would hide that first failure from rate().
func init() {
	names := []string{tick, fork}
	for kind := range machine {
		names = append(names, telemetry.EnumLabel(kind, "OPERATION_KIND_"))
	}
	for _, name := range names {
		operationCount.WithLabelValues(name, "done")
		operationCount.WithLabelValues(name, "failed")
	}
}

func (r *run) name() string {
	switch {
	case r.op.GetTake().GetCause() == coppicev1.SnapshotCause_SNAPSHOT_CAUSE_SCHEDULE:
		return tick
	case r.op.GetKind() == opCreate && r.session.GetParentSessionId() != "":
		return fork
	default:
		return telemetry.EnumLabel(r.op.GetKind(), "OPERATION_KIND_")
	}
}

// observe is execute, timed and traced. An operation that no caller has asked for begins
// a trace, unless it is a tick.
func (r *run) observe(ctx context.Context) error {
	name, began, begin := r.name(), time.Now(), telemetry.StartSpan
	if name == tick {
		begin = telemetry.StartChildSpan
	}
	ctx, span := begin(ctx, name, "coppice.organisation", r.session.GetOrganisation(), "coppice.session", r.session.GetId())
	err := r.execute(ctx)
	span.End(err)
	switch {
	case err != nil:
		operationCount.WithLabelValues(name, "failed").Inc()
	case !r.calledOff:
		operationCount.WithLabelValues(name, "done").Inc()
		operationTimes.WithLabelValues(name).Observe(time.Since(began).Seconds())
		slog.DebugContext(ctx, "finished an operation", "operation", name, "session", r.session.GetId())
	}
	if pause := r.taken.GetSnapshot().GetPause().AsDuration(); pause > 0 {
		pauseTimes.WithLabelValues().Observe(pause.Seconds())
	}
	return err
}

func (r *run) observeStep(ctx context.Context, s step) error {
	ctx, span := telemetry.StartChildSpan(ctx, "step "+s.name)
	began := time.Now()
	err := s.do(r, ctx)
	if err == nil {
		stepTimes.WithLabelValues(r.name(), s.name).Observe(time.Since(began).Seconds())
	}
	if errors.Is(err, errNotIdle) {
		span.End(nil)
	} else {
		span.End(err)
	}
	return err
}

// lag is the worst of a node's sessions, as of its last report to this scheduler.
type lag struct {
	// unstored is how long a snapshot has been on the node alone, and overdue how much
	// longer than its session's upload interval.
	unstored, overdue time.Duration
	reported          time.Time
}

func (l *lag) note(session *store.Session) {
	if since := session.Record.GetUnstoredTime(); since != nil {
		waited := time.Since(since.AsTime())
		l.unstored, l.overdue = max(l.unstored, waited), max(l.overdue, waited-session.GetSnapshotSchedule().GetUploadInterval().AsDuration())
	}
}

// Describe gives the metrics of the nodes.
func (m *Manager) Describe(scrape telemetry.Scrape) {
	// After that, the node is away or reports to another scheduler.
	const lagKept = time.Minute
	for _, node := range m.fleet.List() {
		id := node.GetId()
		scrape.Put("node_ready", "Whether the node can start sandboxes.", telemetry.BoolValue(node.GetReady()), "node", id)
		scrape.Put("node_draining", "Whether the node is being drained.", telemetry.BoolValue(node.GetDraining()), "node", id)
		if found, ok := m.lags.Load(id); ok && time.Since(found.(lag).reported) < lagKept {
			scrape.Put("snapshot_lag_seconds", "The longest that a session's work has been on the node alone.", found.(lag).unstored.Seconds(), "node", id)
			scrape.Put("snapshot_overdue_seconds", "The most by which that is past a session's upload interval.", found.(lag).overdue.Seconds(), "node", id)
		}
	}
}
