package state

import (
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

const (
	// MaxRecoveryAttempts is how often the recovery of a crashed session is tried.
	MaxRecoveryAttempts = 5
	// A session that crashes more than maxCrashes times in crashWindow is not restarted.
	maxCrashes  = 3
	crashWindow = 10 * time.Minute
)

// Crash describes the end of a sandbox whose node has nothing more to save.
type Crash struct {
	Cause  recordv1.FailureCause
	Reason string
	// Advice says what the owner can do if the session is not restarted automatically.
	Advice string
	// EndUnseen means that the sandbox may have stopped before the session's clock did.
	EndUnseen bool
}

// RecordCrash fails a session and schedules its recovery, unless it is in a crash loop.
func RecordCrash(session *store.Session, trigger Trigger, crash Crash) error {
	r := session.Record
	r.CrashTimes = slices.DeleteFunc(r.CrashTimes, func(at *timestamppb.Timestamp) bool { return time.Since(at.AsTime()) > crashWindow })
	r.CrashTimes = append(r.CrashTimes, timestamppb.Now())

	next := Status{State: Failed, Failure: crash.Cause}
	if crashes := len(r.GetCrashTimes()); crashes > maxCrashes {
		next.Reason = fmt.Sprintf("%s; that is %d crashes in %.0f minutes, so it is not started again; %s", crash.Reason, crashes, crashWindow.Minutes(), crash.Advice)
	} else {
		next.Reason, next.Recovery = crash.Reason+"; it is coming back by itself", NewRecovery(session, crash.Reason)
		next.Recovery.EndUnseen = crash.EndUnseen
	}
	return Transition(session, trigger, next)
}

// NewRecovery returns a recovery whose first attempt is due now.
func NewRecovery(session *store.Session, reason string) *recordv1.Recovery {
	return &recordv1.Recovery{Reason: reason, AttemptTime: timestamppb.Now(), Paused: Of(session).Pause == ByCaller}
}

// CountRecoveryAttempt counts an attempt that is about to begin, and schedules the next. The wait doubles each time.
func CountRecoveryAttempt(session *store.Session) {
	recovery := session.Record.GetRecovery()
	recovery.Attempts++
	recovery.AttemptTime = timestamppb.New(time.Now().Add(time.Second << (min(recovery.GetAttempts(), MaxRecoveryAttempts) - 1)))
}

// RecordFailedRecovery adds an event for a failed attempt, and gives up after the last one. The
// session of a silent node is never given up, but its further attempts add no events.
func RecordFailedRecovery(txn *store.Txn, session *store.Session, failure string) error {
	next := Of(session)
	attempts, reason := next.Recovery.GetAttempts(), next.Recovery.GetReason()+"; "+failure
	switch {
	case attempts < MaxRecoveryAttempts:
	case next.Stranded():
		next.Reason = reason + "; the recovery is retried until it works, or the node returns"
	default:
		next.Reason, next.Recovery = reason+"; restore the session once that is fixed", nil
	}
	if attempts <= MaxRecoveryAttempts || !next.Stranded() {
		AddEvent(txn, session, &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_STEP_FAILED, Message: failure})
	}
	return Transition(session, AttemptFailed, next)
}

// maxEarlierLosses bounds the text of earlier unreported losses, which is sent in a header.
const maxEarlierLosses = 1000

// AddLoss keeps a loss, together with any earlier one, until a caller has been told of it.
func AddLoss(session *store.Session, loss *coppicev1.Loss) {
	all := proto.CloneOf(loss)
	if earlier := session.GetUnreportedLoss(); earlier != nil {
		all.Message = fmt.Sprintf("%.*s. Later, %s", maxEarlierLosses, earlier.GetMessage(), loss.GetMessage())
		all.FilesLost = earlier.GetFilesLost() || loss.GetFilesLost()
		all.Rewound = durationpb.New(earlier.GetRewound().AsDuration() + loss.GetRewound().AsDuration())
	}
	session.UnreportedLoss = all
}
