package lifecycle

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/coppice/coppice/internal/telemetry"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/state"
)

// Metrics show these apart from other snapshots and creates.
const tickLabel, forkLabel = "tick", "fork"

var (
	operationCount = telemetry.NewCounter("operations_total", "Operations on sessions that have ended.", "operation", "outcome")
	operationTimes = telemetry.NewLatency("operation_duration_seconds", "How long the operations that were done took.", "operation")
	stepTimes      = telemetry.NewLatency("operation_step_duration_seconds", "How long their steps took.", "operation", "step")
	pauseTimes     = telemetry.NewLatency("snapshot_pause_seconds", "How long full snapshots paused running sessions.")
)

// Every counter starts at zero, because Prometheus' rate() misses the first increase of a series that starts at one.
func init() {
	labels := []string{tickLabel, forkLabel}
	for trigger := range operations {
		labels = append(labels, kindLabel(recordv1.OperationKind(trigger)))
	}
	for _, label := range labels {
		operationCount.WithLabelValues(label, "done")
		operationCount.WithLabelValues(label, "failed")
	}
}

func kindLabel(kind recordv1.OperationKind) string {
	return telemetry.EnumLabel(kind, "OPERATION_KIND_")
}

func (r *run) label() string {
	switch {
	case r.op.GetTake().GetCause() == coppicev1.SnapshotCause_SNAPSHOT_CAUSE_SCHEDULE:
		return tickLabel
	case r.trigger == state.Create && r.session.GetParentSessionId() != "":
		return forkLabel
	default:
		return kindLabel(r.op.GetKind())
	}
}

// measure is execute with metrics and a span. An operation that no caller has asked for begins its
// own trace, unless it is a tick.
func (r *run) measure(ctx context.Context) error {
	label, began, begin := r.label(), time.Now(), telemetry.StartSpan
	if label == tickLabel {
		begin = telemetry.StartChildSpan
	}
	ctx, span := begin(ctx, label, "coppice.organisation", r.session.GetOrganisation(), "coppice.session", r.session.GetId())
	err := r.execute(ctx)
	switch {
	case errors.Is(err, errNotIdle):
		err = nil
	case err != nil:
		operationCount.WithLabelValues(label, "failed").Inc()
	default:
		operationCount.WithLabelValues(label, "done").Inc()
		operationTimes.WithLabelValues(label).Observe(time.Since(began).Seconds())
		slog.DebugContext(ctx, "finished an operation", "operation", label, "session", r.session.GetId())
	}
	span.End(err)
	if pause := r.taken.GetSnapshot().GetPause().AsDuration(); pause > 0 {
		pauseTimes.WithLabelValues().Observe(pause.Seconds())
	}
	return err
}

func (r *run) measureStep(ctx context.Context, s step) error {
	ctx, span := telemetry.StartChildSpan(ctx, "step "+s.name)
	began := time.Now()
	err := s.do(ctx)
	if err == nil {
		stepTimes.WithLabelValues(r.label(), s.name).Observe(time.Since(began).Seconds())
	}
	if errors.Is(err, errNotIdle) {
		span.End(nil)
	} else {
		span.End(err)
	}
	return err
}

// MeasureTicks counts ticks that have been recorded. Nodes take them, but the metrics show them as
// operations with the one step "take".
func MeasureTicks(ticks []*nodev1.Tick) {
	for _, tick := range ticks {
		if tick.GetInfo() == nil {
			operationCount.WithLabelValues(tickLabel, "failed").Inc()
			continue
		}
		operationCount.WithLabelValues(tickLabel, "done").Inc()
		if took := tick.GetDuration().AsDuration(); took > 0 {
			operationTimes.WithLabelValues(tickLabel).Observe(took.Seconds())
			stepTimes.WithLabelValues(tickLabel, "take").Observe(took.Seconds())
		}
		if pause := tick.GetInfo().GetPause().AsDuration(); pause > 0 {
			pauseTimes.WithLabelValues().Observe(pause.Seconds())
		}
	}
}
