package lifecycle

import (
	"context"
	"fmt"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/retention"
	"github.com/coppice/coppice/services/scheduler/internal/snapshots"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// unsyncedWrites is what a guest's own kernel loses. Its daemon syncs what finished commands wrote.
const unsyncedWrites = ", with any writes that had not been synced"

// lossIfFailed is lossOnStart for a start that a caller has asked for. Only a failed session loses anything by it.
func (r *Runner) lossIfFailed(ctx context.Context, session *store.Session, from *recordv1.Snapshot, diskOnly bool) (*coppicev1.Loss, error) {
	if session.GetState() != state.Failed {
		return nil, nil
	}
	return r.lossOnStart(ctx, session, from, diskOnly, "the sandbox had failed")
}

// lossOnStart describes what a failed session loses by starting from a snapshot, or returns nil if
// it loses nothing. cause begins the message, and says why the session failed.
func (r *Runner) lossOnStart(ctx context.Context, session *store.Session, from *recordv1.Snapshot, diskOnly bool, cause string) (*coppicev1.Loss, error) {
	head, err := r.Store.Head(ctx, session)
	if err != nil {
		return nil, err
	}
	hasLastFiles := state.HasNotRunSince(session, from) || (state.HasNotRunSince(session, head) && snapshots.HasDisk(from, head.GetInfo().GetDiskId()))
	rewound := max(state.WorkSince(session, from), 0)
	loss := &coppicev1.Loss{Rewound: durationpb.New(rewound), FilesLost: !hasLastFiles || from.GetInfo().GetDiskDamaged()}
	amount := "the last " + rewound.Round(time.Second/10).String()
	if state.Of(session).Recovery.GetEndUnseen() {
		amount = "at most " + amount
	}

	switch {
	case !loss.GetFilesLost() && !diskOnly && rewound == 0:
		return nil, nil
	case !loss.GetFilesLost() && !diskOnly:
		loss.Message = fmt.Sprintf("%s, and the session came back from %s. No file on its disk has changed since then, but its processes and /dev/shm have lost %s of their work", cause, snapshots.Describe(from), amount)
		if from.GetInfo().GetGuestKernel() {
			loss.Message += unsyncedWrites
		}
	case !loss.GetFilesLost():
		loss.Rewound, loss.Message = nil, cause+", and the session came back with its disk as it was then. Its processes were lost"
		if from.GetInfo().GetGuestKernel() && from.GetSnapshot().GetCause() == coppicev1.SnapshotCause_SNAPSHOT_CAUSE_CRASH {
			loss.Message += unsyncedWrites
		}
		loss.Message += offerCheckpoint(session)
	case from.GetInfo().GetDiskDamaged():
		loss.Message = cause + ", and the session came back with its disk as it was then. Its processes were lost, and recent files may be missing or damaged" + offerCheckpoint(session)
	default:
		if rolledBack, err := r.isLeftBehind(ctx, session, from); err != nil {
			return nil, err
		} else if rolledBack {
			// The clocks of two branches of history cannot be compared.
			loss.Rewound, amount = durationpb.New(time.Since(retention.Time(from))), "a later rollback and all the rest"
		}
		loss.Message = fmt.Sprintf("%s, and the session came back from %s, which lacks %s of its work. Files that were written in that time are lost", cause, snapshots.Describe(from), amount)
		if diskOnly {
			loss.Message += ", and so are all its processes"
		}
		if head != nil && from.GetSnapshot().GetId() != session.GetHeadSnapshotId() {
			loss.Message += ". " + describeNewestFiles(session, head)
		}
	}
	return loss, nil
}

// isLeftBehind reports whether a snapshot is on a branch of history that the session has left by a rollback.
func (r *Runner) isLeftBehind(ctx context.Context, session *store.Session, snapshot *recordv1.Snapshot) (bool, error) {
	id := snapshot.GetSnapshot().GetId()
	if id != session.GetStoredSnapshotId() || session.GetHeadSnapshotId() == "" {
		return false, nil
	}
	ancestor, err := r.Snapshots.IsNearestStored(ctx, session, id)
	return !ancestor, err
}

func describeNewestFiles(session *store.Session, head *recordv1.Snapshot) string {
	text := "Its newest files are in snapshot " + head.GetSnapshot().GetId()
	switch {
	case state.Of(session).Stranded():
		return text + ", which only that node has"
	case head.GetInfo().GetDiskDamaged():
		return text + ", which may be damaged"
	default:
		return text
	}
}

// ownCheckpoint is the id of the session's newest full snapshot, unless that is its parent's or its template's.
func ownCheckpoint(session *store.Session) string {
	if ref := session.Record.GetCheckpoint().GetSnapshot(); ref.GetSessionId() == session.GetId() {
		return ref.GetSnapshotId()
	}
	return ""
}

// offerCheckpoint returns a sentence on how to get lost processes back, if a snapshot has them.
func offerCheckpoint(session *store.Session) string {
	if id := ownCheckpoint(session); id != "" {
		return fmt.Sprintf(". `coppice rollback %s %s` brings back the processes of its last full snapshot, with the files of that time", session.GetId(), id)
	}
	return ""
}

// recordLoss keeps the operation's loss for the next caller, and protects the checkpoint that it may offer from pruning.
func (r *run) recordLoss(ctx context.Context, txn *store.Txn) error {
	if r.op.GetLoss() == nil {
		return nil
	}
	state.AddLoss(r.session, r.op.GetLoss())
	checkpoint, err := r.Store.SnapshotIfExists(ctx, r.session, ownCheckpoint(r.session))
	if checkpoint != nil && checkpoint.GetSnapshot().GetId() != r.session.GetHeadSnapshotId() {
		checkpoint.CrashTime = timestamppb.Now()
		txn.PutSnapshot(checkpoint)
	}
	return err
}
