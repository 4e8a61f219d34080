package lifecycle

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
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// History is looked at less often the older it is.
const minTidyEvery, maxTidyEvery = time.Minute, time.Hour

// tidyDue thins and stores the history of the sessions whose turn it is.
func (m *Manager) tidyDue(ctx context.Context, org string) error {
	sessions, err := m.due(ctx, org, time.Now())
	for _, session := range sessions {
		if idle(session) && passed(session.Record.GetTidyTime()) {
			err = errors.Join(err, m.tidy(ctx, session, time.Now()))
		}
	}
	return err
}

// squeezer returns what thins, out of turn, the history on nodes that are short of space.
func (m *Manager) squeezer() func(ctx context.Context, org string) error {
	type look struct {
		session, head string
		pressure      nodev1.Pressure
	}
	// Pressure can last for days, and a history that has not grown need not be read each second.
	type looks struct {
		seen  map[look]bool
		since time.Time
	}
	var byOrganisation sync.Map
	return func(ctx context.Context, org string) error {
		short := m.fleet.UnderDiskPressure()
		if len(short) == 0 {
			return nil
		}
		found, _ := byOrganisation.LoadOrStore(org, &looks{})
		own := found.(*looks)
		if time.Since(own.since) > minTidyEvery {
			own.seen, own.since = map[look]bool{}, time.Now()
		}
		sessions, err := m.due(ctx, org, store.Never)
		for id, session := range sessions {
			now := look{session: id, head: session.GetHeadSnapshotId()}
			for _, node := range session.Record.GetNodes() {
				now.pressure = max(now.pressure, short[node].GetPressure())
			}
			if idle(session) && now.pressure != nodev1.Pressure_PRESSURE_UNSPECIFIED && !own.seen[now] {
				own.seen[now], err = true, errors.Join(err, m.tidy(ctx, session, time.Now()))
			}
		}
		return err
	}
}

// tidy removes what has expired of a session's history and, if it is the session's
// turn, has the older part of the rest stored.
func (m *Manager) tidy(ctx context.Context, session *store.Session, now time.Time) error {
	history, err := m.store.History(ctx, session)
	if err != nil {
		return err
	}
	expired, err := m.expired(ctx, session, history, now)
	itsTurn := !store.TimeOrNever(session.Record.GetTidyTime()).After(now)
	if err != nil || (len(expired) == 0 && !itsTurn) {
		return err
	}
	txn := m.store.Begin(session.GetOrganisation())
	history = forget(txn, session, history, expired)
	if itsTurn {
		session.Record.TidyTime = nextTidy(session, history, now)
	}
	txn.PutSession(session)
	if err := txn.Commit(ctx); errors.Is(err, store.ErrConflict) {
		return nil
	} else if err != nil {
		return err
	}
	if due := history.ToStore(now); itsTurn && len(due) > 0 {
		m.storeInBackground("the history", session, due)
	}
	return nil
}

// expired is what retention would let go of, less what is still needed.
func (m *Manager) expired(ctx context.Context, session *store.Session, history retention.History, now time.Time) (retention.History, error) {
	short, undo := m.fleet.UnderDiskPressure(), session.Record.GetUndoSnapshotId()
	needed := []string{
		session.GetHeadSnapshotId(), session.GetStoredSnapshotId(),
		// The last command may have changed nothing, and an undo then takes back the one before.
		undo, indexByID(history)[undo].GetUndoSnapshotId(),
	}
	// A full node takes no newer checkpoint, and this one may hold just what was deleted
	// to make room. A crash then boots the disk.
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
			if keep, err = m.store.HasForks(ctx, session.GetOrganisation(), id); err != nil {
				return nil, err
			}
		}
		if !keep {
			expired = append(expired, s)
		}
	}
	return expired, nil
}

// nextTidy is nil once nothing is left that could expire or be stored.
func nextTidy(session *store.Session, history retention.History, now time.Time) *timestamppb.Timestamp {
	if !slices.ContainsFunc(history, func(s *recordv1.Snapshot) bool {
		return !retention.Stored(s) || (!retention.Requested(s) && s.GetSnapshot().GetId() != session.GetHeadSnapshotId())
	}) {
		return nil
	}
	wait := max(now.Sub(retention.Time(history[0]))/10, minTidyEvery)
	// Sleepers are many, and some keep a point for ever, so their turns go on getting rarer.
	if session.GetState() != suspended {
		wait = min(wait, maxTidyEvery)
	}
	return timestamppb.New(now.Add(wait))
}

// tidySoon notes that a session's history has grown.
func tidySoon(session *store.Session) {
	if soon := time.Now().Add(minTidyEvery); store.TimeOrNever(session.Record.GetTidyTime()).After(soon) {
		session.Record.TidyTime = timestamppb.New(soon)
	}
}
