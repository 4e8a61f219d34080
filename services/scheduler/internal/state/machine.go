// Package state is the state machine of a session. It reads and changes a session's record
// in memory, and does no I/O.
//
// A session has a Status: running, paused, suspended or failed, with the cause. Only
// Transition changes it, and only as the table in this file allows. While an operation is
// under way, callers see a transient state such as "pausing", but the status stays as it
// was until the operation is committed.
package state

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// State is a session's state as the public API shows it.
type State = coppicev1.SessionState

// The states that a session can stay in.
const (
	Running   = coppicev1.SessionState_SESSION_STATE_RUNNING
	Paused    = coppicev1.SessionState_SESSION_STATE_PAUSED
	Suspended = coppicev1.SessionState_SESSION_STATE_SUSPENDED
	Failed    = coppicev1.SessionState_SESSION_STATE_FAILED
)

// The transient states, which a session shows during an operation.
const (
	Creating    = coppicev1.SessionState_SESSION_STATE_CREATING
	Pausing     = coppicev1.SessionState_SESSION_STATE_PAUSING
	Resuming    = coppicev1.SessionState_SESSION_STATE_RESUMING
	Suspending  = coppicev1.SessionState_SESSION_STATE_SUSPENDING
	Restoring   = coppicev1.SessionState_SESSION_STATE_RESTORING
	RollingBack = coppicev1.SessionState_SESSION_STATE_ROLLING_BACK
	Moving      = coppicev1.SessionState_SESSION_STATE_MOVING
)

// none is the state of a session that has never had a sandbox.
const none = coppicev1.SessionState_SESSION_STATE_UNSPECIFIED

// Trigger is what causes a transition.
type Trigger int32

// The operations. Each has the number of its stored kind.
const (
	Create   = Trigger(recordv1.OperationKind_OPERATION_KIND_CREATE)
	Pause    = Trigger(recordv1.OperationKind_OPERATION_KIND_PAUSE)
	Resume   = Trigger(recordv1.OperationKind_OPERATION_KIND_RESUME)
	Snapshot = Trigger(recordv1.OperationKind_OPERATION_KIND_SNAPSHOT)
	Suspend  = Trigger(recordv1.OperationKind_OPERATION_KIND_SUSPEND)
	Restore  = Trigger(recordv1.OperationKind_OPERATION_KIND_RESTORE)
	Rollback = Trigger(recordv1.OperationKind_OPERATION_KIND_ROLLBACK)
	Salvage  = Trigger(recordv1.OperationKind_OPERATION_KIND_SALVAGE)
	Recover  = Trigger(recordv1.OperationKind_OPERATION_KIND_RECOVER)
	Resize   = Trigger(recordv1.OperationKind_OPERATION_KIND_RESIZE)
	Move     = Trigger(recordv1.OperationKind_OPERATION_KIND_MOVE)
)

// The triggers that need no work on a node, and so take a single write.
const (
	// CallerConfirmed is a caller's pause or suspend of a session that is in that state already.
	CallerConfirmed Trigger = 100 + iota
	// NodeReported is a report that the sandbox is running or paused, where the record says otherwise.
	NodeReported
	// SandboxEnded is a report that the sandbox has crashed.
	SandboxEnded
	// SandboxLost means that the node is silent, or no longer has the sandbox.
	SandboxLost
	// AttemptFailed is the failure of a salvage or a recovery.
	AttemptFailed
	// SandboxAdopted means that a node runs a sandbox whose start Redis has lost.
	SandboxAdopted
	// RecordRestored means that Redis has lost the record or a suspend, and the bucket had it.
	RecordRestored
	// LocalDataPurged means that the organisation's key was revoked before the session was stored.
	LocalDataPurged
)

// rule is one row of the state machine.
type rule struct {
	// verb names the trigger in error messages.
	verb     string
	from, to []State
	// during is an operation's transient state, if it has one.
	during State
}

var (
	live     = []State{Running, Paused}
	existing = []State{Running, Paused, Suspended, Failed}
	anyState = []State{none, Running, Paused, Suspended, Failed}
)

// rules is the whole state machine. A row without "to" leaves the status as it is, and so
// does an operation that fails. Delete has no row, because it removes the record from any state.
var rules = map[Trigger]rule{
	Create:   {verb: "create", from: []State{none}, during: Creating, to: []State{Running}},
	Pause:    {verb: "pause", from: []State{Running}, during: Pausing, to: []State{Paused}},
	Resume:   {verb: "resume", from: []State{Paused}, during: Resuming, to: []State{Running}},
	Snapshot: {verb: "snapshot", from: live},
	Suspend:  {verb: "suspend", from: live, during: Suspending, to: []State{Suspended}},
	Restore:  {verb: "restore", from: []State{Suspended, Failed}, during: Restoring, to: live},
	Rollback: {verb: "roll back", from: existing, during: RollingBack, to: []State{Running}},
	Salvage:  {verb: "salvage", from: []State{Failed}, to: []State{Failed}},
	Recover:  {verb: "recover", from: []State{Failed}, during: Restoring, to: live},
	Resize:   {verb: "resize", from: existing, during: Restoring, to: []State{Running}},
	Move:     {verb: "move", from: live, during: Moving},

	CallerConfirmed: {verb: "keep asleep", from: []State{Paused, Suspended}, to: []State{Paused, Suspended}},
	NodeReported:    {verb: "update", from: []State{Running, Paused, Failed}, to: live},
	SandboxEnded:    {verb: "record the crash of", from: anyState, to: []State{Failed}},
	SandboxLost:     {verb: "record the loss of", from: []State{Running, Paused, Failed}, to: []State{Failed}},
	AttemptFailed:   {verb: "record a failed recovery of", from: []State{Failed}, to: []State{Failed}},
	SandboxAdopted:  {verb: "adopt the sandbox of", from: anyState, to: live},
	RecordRestored:  {verb: "restore the record of", from: anyState, to: []State{Suspended}},
	LocalDataPurged: {verb: "purge", from: existing, to: []State{Suspended, Failed}},
}

func (t Trigger) String() string { return rules[t].verb }

// Check returns an error for the caller if the session's state does not allow the trigger.
func Check(session *store.Session, trigger Trigger) error {
	if slices.Contains(rules[trigger].from, session.GetState()) {
		return nil
	}
	return Forbidden(trigger.String(), session)
}

// Forbidden is the error for an action that the session's state does not allow. It says what to do instead.
func Forbidden(verb string, session *store.Session) error {
	advice := map[State]string{
		Paused:    "resume it instead",
		Suspended: "restore it first",
		Failed:    session.GetStateReason(),
	}[session.GetState()]
	name := strings.ToLower(strings.TrimPrefix(session.GetState().String(), "SESSION_STATE_"))
	return status.Errorf(codes.FailedPrecondition, "cannot %s session %s, which is %s: %s", verb, session.GetId(), name, advice)
}

// Transition gives a session its next status, or changes nothing and returns an error.
func Transition(session *store.Session, trigger Trigger, next Status) error {
	if err := Check(session, trigger); err != nil {
		return err
	}
	if !slices.Contains(rules[trigger].to, next.State) {
		return status.Errorf(codes.Internal, "session %s: the state machine does not allow %q to end in %s", session.GetId(), trigger, next.State)
	}
	// A caller's pause outlasts a failure, so that the session comes back paused.
	if previous := Of(session); next.State == Failed && previous.State != Suspended && previous.Pause == ByCaller {
		next.Pause = ByCaller
	}
	next.writeTo(session)

	r, now := session.Record, timestamppb.Now()
	r.SleepRetryTime, r.WakeTime, r.ActiveTime = nil, nil, nil
	if next.State == Running {
		SetClock(session, Clock(session, now))
	} else {
		StopClock(session, now)
	}
	if next.State == Paused {
		r.ActiveTime = now
	}
	return nil
}

// Begin attaches an operation to a session, which shows the operation's transient state until End.
func Begin(session *store.Session, trigger Trigger, op *recordv1.Operation) error {
	if err := Check(session, trigger); err != nil {
		return err
	}
	op.Kind, op.From = recordv1.OperationKind(trigger), session.GetState()
	session.State, session.Record.Operation = cmp.Or(rules[trigger].during, op.GetFrom()), op
	// Based on the time, so that the step number still grows after Redis has lost some writes.
	session.Record.Step = max(session.Record.GetStep()+1, uint64(time.Now().UnixMicro()))
	return nil
}

// End detaches the session's operation, if it has one. The session shows its earlier state
// again, from which a successful operation then makes its Transition.
func End(session *store.Session) {
	if op := session.Record.GetOperation(); op != nil {
		session.State, session.Record.Operation = op.GetFrom(), nil
	}
}

// AddEvent records an event that shows the session's current state.
func AddEvent(txn *store.Txn, session *store.Session, event *coppicev1.Event) {
	event.SessionId, event.State = session.GetId(), session.GetState()
	txn.AddEvent(session, event)
}
