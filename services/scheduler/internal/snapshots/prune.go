package snapshots

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	"github.com/coppice/coppice/services/scheduler/internal/retention"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// The older a history is, the less often it is pruned.
const minPruneInterval, maxPruneInterval = time.Minute, time.Hour

// SchedulePrune must follow any addition to a session's history.
func SchedulePrune(session *store.Session) {
	if next := time.Now().Add(minPruneInterval); store.TimeOrNever(session.Record.GetPruneTime()).After(next) {
		session.Record.PruneTime = timestamppb.New(next)
	}
}

// PruneDue prunes the histories of an organisation whose time has come.
func (m *Manager) PruneDue(ctx context.Context, org string) error {
	due, err := m.Store.DueSessions(ctx, org, time.Now())
	for _, session := range due {
		if session.Idle() && store.Passed(session.Record.GetPruneTime()) {
			err = errors.Join(err, m.Prune(ctx, session, time.Now()))
		}
	}
	return err
}

// DiskPressurePruner returns a pass that prunes, ahead of their time, the histories on nodes that are short of space.
func (m *Manager) DiskPressurePruner() func(ctx context.Context, org string) error {
	type visit struct {
		session string
		// serial changes with every write, so a prune that lost to one is repeated.
		serial   uint64
		pressure nodev1.Pressure
	}
	// Pressure can last for days, so the history of an unchanged session is read only once in each minPruneInterval.
	type recent struct {
		visited map[visit]bool
		since   time.Time
	}
	var byOrganisation sync.Map
	return func(ctx context.Context, org string) error {
		short := m.Fleet.UnderDiskPressure()
		if len(short) == 0 {
			return nil
		}
		found, _ := byOrganisation.LoadOrStore(org, &recent{})
		own := found.(*recent)
		if time.Since(own.since) > minPruneInterval {
			own.visited, own.since = map[visit]bool{}, time.Now()
		}
		scheduled, err := m.Store.DueSessions(ctx, org, store.Never)
		for id, session := range scheduled {
			this := visit{session: id, serial: session.Record.GetSerial()}
			for _, node := range session.Record.GetNodes() {
				this.pressure = max(this.pressure, short[node].GetPressure())
			}
			if session.Idle() && this.pressure != nodev1.Pressure_PRESSURE_UNSPECIFIED && !own.visited[this] {
				own.visited[this], err = true, errors.Join(err, m.Prune(ctx, session, time.Now()))
			}
		}
		return err
	}
}

// Prune removes a session's expired snapshots. If the session is due, it also uploads the older of those that remain.
func (m *Manager) Prune(ctx context.Context, session *store.Session, now time.Time) error {
	history, err := m.Store.History(ctx, session)
	if err != nil {
		return err
	}
	expired, err := m.expired(ctx, session, history, now)
	due := !store.TimeOrNever(session.Record.GetPruneTime()).After(now)
	if err != nil || (len(expired) == 0 && !due) {
		return err
	}
	txn := m.Store.Begin(session.GetOrganisation())
	history = Remove(txn, session, history, expired)
	if due {
		session.Record.PruneTime = nextPrune(session, history, now)
	}
	written, err := txn.TryPutSession(ctx, session)
	if old := history.ToStore(now); written && due && len(old) > 0 {
		m.uploadInBackground("the history", session, old)
	}
	return err
}

// expired returns the snapshots that retention no longer keeps, and that the session and its forks do not need.
func (m *Manager) expired(ctx context.Context, session *store.Session, history retention.History, now time.Time) (retention.History, error) {
	short, undo := m.Fleet.UnderDiskPressure(), session.Record.GetUndoSnapshotId()
	needed := []string{
		session.GetHeadSnapshotId(), session.GetStoredSnapshotId(),
		// The last command may have changed nothing, and an undo then takes back the one before it.
		undo, ByID(history)[undo].GetUndoSnapshotId(),
	}
	// A full node takes no newer checkpoint, and this one may pin the very files that were deleted
	// to make room. Without it, a crashed session boots from its disk.
	if short[session.GetNode()].GetPressure() != nodev1.Pressure_PRESSURE_CRITICAL {
		needed = append(needed, session.Record.GetCheckpoint().GetSnapshot().GetSnapshotId())
	}
	var expired retention.History
	for _, s := range history.Expired(now, func(s *recordv1.Snapshot) nodev1.Pressure {
		if node := short[s.GetNode()]; !retention.Stored(s) || node.GetStoresLocally() {
			return node.GetPressure()
		}
		return nodev1.Pressure_PRESSURE_UNSPECIFIED
	}) {
		id := s.GetSnapshot().GetId()
		keep := slices.Contains(needed, id)
		if !keep && s.GetUseTime() != nil {
			var err error
			if keep, err = m.Store.HasForks(ctx, session.GetOrganisation(), id); err != nil {
				return nil, err
			}
		}
		if !keep {
			expired = append(expired, s)
		}
	}
	return expired, nil
}

// nextPrune returns nil once no snapshot is left that could expire or needs an upload.
func nextPrune(session *store.Session, history retention.History, now time.Time) *timestamppb.Timestamp {
	if !slices.ContainsFunc(history, func(s *recordv1.Snapshot) bool {
		return !retention.Stored(s) || (!retention.Requested(s) && s.GetSnapshot().GetId() != session.GetHeadSnapshotId())
	}) {
		return nil
	}
	wait := max(now.Sub(retention.Time(history[0]))/10, minPruneInterval)
	// There can be very many suspended sessions, so their interval has no upper limit.
	if session.GetState() != state.Suspended {
		wait = min(wait, maxPruneInterval)
	}
	return timestamppb.New(now.Add(wait))
}
