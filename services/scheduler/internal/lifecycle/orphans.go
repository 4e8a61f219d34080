package lifecycle

import (
	"context"
	"log/slog"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

const forksPerPage = 100

// uploadOrphans has the forks of a deleted session stored now, if they have nothing stored.
// After the loss of their node they would have gone back to the parent's snapshot, and one
// that changes nothing would never get a snapshot of its own.
func (m *Manager) uploadOrphans(ctx context.Context, org, parent string) error {
	query := &coppicev1.ListSessionsRequest{ParentSessionId: parent}
	for {
		forks, next, err := m.store.ListSessions(ctx, org, query, forksPerPage)
		for _, fork := range forks {
			if !hasSandbox(fork.GetState()) || fork.GetStoredSnapshotId() != "" || fork.GetSnapshotSchedule().GetUploadInterval().AsDuration() == 0 {
				continue
			}
			// One fork's failure must not keep the parent's data from being removed.
			if err := m.uploadNow(ctx, fork); err != nil && status.Code(err) != codes.NotFound {
				slog.Warn("could not save a fork whose parent was deleted", "session", fork.GetId(), "error", err)
			}
		}
		if query.PageToken = next; next == "" || err != nil {
			return err
		}
	}
}

// uploadNow makes a session's upload due, after giving it a snapshot if it has none.
func (m *Manager) uploadNow(ctx context.Context, of *coppicev1.Session) error {
	snapshot := func(full bool) error {
		_, _, err := m.change(ctx, request{org: of.GetOrganisation()}, of.GetId(), func(p *plan, session *store.Session) error {
			if session.GetHeadSnapshotId() == "" && hasSandbox(session.GetState()) {
				p.begin(session, &recordv1.Operation{Kind: opSnapshot, Take: p.planTake(session, full, coppicev1.SnapshotCause_SNAPSHOT_CAUSE_SCHEDULE)})
			}
			return nil
		})
		return err
	}
	if of.GetSnapshotSchedule().GetFullInterval().AsDuration() == 0 || snapshot(true) != nil {
		if err := snapshot(false); err != nil {
			return err
		}
	}
	_, err := m.edit(ctx, of.GetOrganisation(), of.GetId(), func(_ *store.Txn, session *store.Session) error {
		session.Record.UploadTime = timestamppb.Now()
		return nil
	})
	return err
}
