package reconcile

import (
	"context"
	"errors"
	"time"

	"github.com/coppice/coppice/internal/telemetry"
	"github.com/coppice/coppice/services/scheduler/internal/background"
	"github.com/coppice/coppice/services/scheduler/internal/perorg"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// CheckNodes fails the sessions of nodes that have been silent for too long.
func (r *Reconciler) CheckNodes(ctx context.Context) error {
	lost, err := r.Fleet.Refresh(ctx)
	for _, node := range lost {
		// This is a job, so that an unreachable shard delays neither the next Refresh nor another node's sessions.
		r.Jobs.Start("fail the sessions of node "+node, background.LongJob, func(ctx context.Context) error {
			err := perorg.Each(r.Store.Queues.Sandboxes.Organisations(node), func(org string) error {
				if r.Fleet.Alive(node) {
					return nil // It has come back meanwhile.
				}
				return r.FailSessionsOn(ctx, org, node)
			})
			if err != nil || !r.Fleet.Remote() {
				return err
			}
			return r.Drainer.ForgetIfDeleted(ctx, node)
		})
	}
	return err
}

// FailSessionsOn fails an organisation's sessions on a node that has stopped reporting.
func (r *Reconciler) FailSessionsOn(ctx context.Context, org, node string) error {
	placed, err := r.Store.PlacedOn(ctx, org, node)
	if err != nil {
		return err
	}
	found, err := r.Store.Sessions(ctx, org, placed)
	var storageErr error
	for _, session := range found {
		if !session.Idle() || !state.HasSandbox(session.GetState()) || session.GetNode() != node {
			continue
		}
		// Redis may have lost a suspend. If storage does not answer, it is not asked again for the other sessions.
		if storageErr == nil && r.Fleet.Remote() {
			var redone bool
			if redone, storageErr = r.Snapshots.RedoLostSuspend(ctx, session); redone {
				continue
			}
		}
		err = errors.Join(err, r.failSilent(ctx, session))
	}
	return err
}

// uploadLag is the worst among a node's sessions, as of the node's last report to this scheduler.
type uploadLag struct {
	// unstored is how long a snapshot has been only on the node, and overdue is how much longer
	// that is than its session's upload interval.
	unstored, overdue time.Duration
	reported          time.Time
}

func (l *uploadLag) include(session *store.Session) {
	if since := session.Record.GetUnstoredTime(); since != nil {
		waited := time.Since(since.AsTime())
		l.unstored, l.overdue = max(l.unstored, waited), max(l.overdue, waited-session.GetSnapshotSchedule().GetUploadInterval().AsDuration())
	}
}

// WriteMetrics adds the nodes' metrics to a scrape.
func (r *Reconciler) WriteMetrics(scrape telemetry.Scrape) {
	// A lag that is older than this is of a node that is away, or reports to another scheduler.
	const lagKept = time.Minute
	for _, node := range r.Fleet.List() {
		id := node.GetId()
		scrape.Put("node_ready", "Whether the node can start sandboxes.", telemetry.BoolValue(node.GetReady()), "node", id)
		scrape.Put("node_draining", "Whether the node is being drained.", telemetry.BoolValue(node.GetDraining()), "node", id)
		if found, ok := r.lags.Load(id); ok && time.Since(found.(uploadLag).reported) < lagKept {
			scrape.Put("snapshot_lag_seconds", "The longest that a session's work has been on the node alone.", found.(uploadLag).unstored.Seconds(), "node", id)
			scrape.Put("snapshot_overdue_seconds", "The most by which that is past a session's upload interval.", found.(uploadLag).overdue.Seconds(), "node", id)
		}
	}
}
