package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// maxEarlierLosses bounds the text that is kept of losses which nobody has been told of,
// since it travels in a header.
const maxEarlierLosses = 1000

// addLoss keeps a loss until a caller is told of it, together with any earlier one.
func addLoss(session *store.Session, loss *coppicev1.Loss) {
	all := proto.CloneOf(loss)
	if earlier := session.GetUnreportedLoss(); earlier != nil {
		all.Message = fmt.Sprintf("%.*s. Later, %s", maxEarlierLosses, earlier.GetMessage(), loss.GetMessage())
		all.FilesLost = earlier.GetFilesLost() || loss.GetFilesLost()
		all.Rewound = durationpb.New(earlier.GetRewound().AsDuration() + loss.GetRewound().AsDuration())
	}
	session.UnreportedLoss = all
}

var errAlreadyReported = errors.New("another call has reported the loss")

// TakeLoss returns the session's unreported loss to exactly one caller, and nil to the others.
func (m *Manager) TakeLoss(ctx context.Context, session *store.Session, requestID string) (loss *coppicev1.Loss, _ error) {
	_, err := m.edit(ctx, session.GetOrganisation(), session.GetId(), func(_ *store.Txn, session *store.Session) error {
		if loss = session.GetUnreportedLoss(); loss == nil {
			return errAlreadyReported
		}
		session.UnreportedLoss, session.Record.ReportedLoss = nil, &recordv1.ReportedLoss{Loss: loss, RequestId: requestID}
		return nil
	})
	if errors.Is(err, errAlreadyReported) {
		return nil, nil
	}
	return loss, err
}

// lossIfFailed is lossOnStart for a start that a caller has asked for.
func (m *Manager) lossIfFailed(ctx context.Context, session *store.Session, from *recordv1.Snapshot, diskOnly bool) (*coppicev1.Loss, error) {
	if session.GetState() != failed {
		return nil, nil
	}
	return m.lossOnStart(ctx, session, from, diskOnly, "the sandbox had failed")
}

// lossOnStart describes what a failed session loses by a start from a snapshot. It is nil
// if that is nothing. cause is a sentence that says why the session failed.
func (m *Manager) lossOnStart(ctx context.Context, session *store.Session, from *recordv1.Snapshot, diskOnly bool, cause string) (*coppicev1.Loss, error) {
	head, err := m.snapshotIfAny(ctx, session, session.GetHeadSnapshotId())
	if err != nil {
		return nil, err
	}
	isHead := from.GetSnapshot().GetId() == session.GetHeadSnapshotId()
	hasLastFiles := holdsLastState(from, session) || (holdsLastState(head, session) && sameDisk(from, head.GetInfo().GetDiskId()))
	rewound := max(sessionClock(session, timestamppb.Now()).Sub(snapshotClock(from)), 0)
	loss := &coppicev1.Loss{Rewound: durationpb.New(rewound), FilesLost: !hasLastFiles || from.GetInfo().GetDiskDamaged()}
	amount := "the last " + rewound.Round(time.Second/10).String()
	if session.Record.GetRecovery().GetEndUnseen() {
		amount = "at most " + amount
	}

	switch {
	case !loss.GetFilesLost() && !diskOnly && rewound == 0:
		return nil, nil
	case !loss.GetFilesLost() && !diskOnly:
		loss.Message = fmt.Sprintf("%s, and the session came back from %s. No file on its disk has changed since then, but its processes and /dev/shm have lost %s of their work", cause, describeTime(from), amount)
	case !loss.GetFilesLost():
		loss.Rewound, loss.Message = nil, cause+", and the session came back with its disk as it was then. Its processes were lost"
		if from.GetInfo().GetGuestKernel() && from.GetSnapshot().GetCause() == coppicev1.SnapshotCause_SNAPSHOT_CAUSE_CRASH {
			loss.Message += ", with any writes that they had not synced"
		}
		loss.Message += offerCheckpoint(session)
	case from.GetInfo().GetDiskDamaged():
		loss.Message = cause + ", and the session came back with its disk as it was then. Its processes were lost, and recent files may be missing or damaged" + offerCheckpoint(session)
	default:
		if rolledBack, err := m.isLeftBehind(ctx, session, from); err != nil {
			return nil, err
		} else if rolledBack {
			// The clocks of two lines of history cannot be compared.
			loss.Rewound, amount = durationpb.New(time.Since(from.GetSnapshot().GetCreateTime().AsTime())), "a later rollback and all the rest"
		}
		loss.Message = fmt.Sprintf("%s, and the session came back from %s, which lacks %s of its work. Files that were written in that time are lost", cause, describeTime(from), amount)
		if diskOnly {
			loss.Message += ", and so are all its processes"
		}
		if head != nil && !isHead {
			loss.Message += ". " + describeNewestFiles(session, head)
		}
	}
	return loss, nil
}

// isLeftBehind reports whether a snapshot is on a line of history that the session has left.
func (m *Manager) isLeftBehind(ctx context.Context, session *store.Session, snapshot *recordv1.Snapshot) (bool, error) {
	id := snapshot.GetSnapshot().GetId()
	if id != session.GetStoredSnapshotId() || session.GetHeadSnapshotId() == "" {
		return false, nil
	}
	ancestor, err := m.betterToComeBackTo(ctx, session, id)
	return !ancestor, err
}

func describeNewestFiles(session *store.Session, head *recordv1.Snapshot) string {
	text := "Its newest files are in snapshot " + head.GetSnapshot().GetId()
	switch {
	case session.Record.GetStranded():
		return text + ", which only that node has"
	case head.GetInfo().GetDiskDamaged():
		return text + ", which may be damaged"
	default:
		return text
	}
}

// ownCheckpoint is the id of the session's checkpoint, unless that is its parent's or its template's.
func ownCheckpoint(session *store.Session) string {
	if ref := session.Record.GetCheckpoint().GetSnapshot(); ref.GetSessionId() == session.GetId() {
		return ref.GetSnapshotId()
	}
	return ""
}

// offerCheckpoint is a further sentence for a loss of processes, if they can be brought back.
func offerCheckpoint(session *store.Session) string {
	if id := ownCheckpoint(session); id != "" {
		return fmt.Sprintf(". `coppice rollback %s %s` brings back the processes of its last full snapshot, with the files of that time", session.GetId(), id)
	}
	return ""
}

// recordLoss keeps the operation's loss for the next caller, and the checkpoint that it may offer.
func (r *run) recordLoss(ctx context.Context, txn *store.Txn) error {
	if r.op.GetKind() == opRollback {
		// The caller has chosen a state, and is told of any loss by this very call.
		r.session.UnreportedLoss = nil
	}
	if r.op.GetLoss() == nil {
		return nil
	}
	addLoss(r.session, r.op.GetLoss())
	checkpoint, err := r.snapshotIfAny(ctx, r.session, ownCheckpoint(r.session))
	if checkpoint != nil && checkpoint.GetSnapshot().GetId() != r.session.GetHeadSnapshotId() {
		checkpoint.CrashTime = timestamppb.Now()
		txn.PutSnapshot(checkpoint)
	}
	return err
}
