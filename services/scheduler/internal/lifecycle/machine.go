package lifecycle

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

type state = coppicev1.SessionState

const (
	// unchanged, in the table, keeps the state that the operation began in.
	unchanged   = coppicev1.SessionState_SESSION_STATE_UNSPECIFIED
	creating    = coppicev1.SessionState_SESSION_STATE_CREATING
	running     = coppicev1.SessionState_SESSION_STATE_RUNNING
	pausing     = coppicev1.SessionState_SESSION_STATE_PAUSING
	paused      = coppicev1.SessionState_SESSION_STATE_PAUSED
	resuming    = coppicev1.SessionState_SESSION_STATE_RESUMING
	suspending  = coppicev1.SessionState_SESSION_STATE_SUSPENDING
	suspended   = coppicev1.SessionState_SESSION_STATE_SUSPENDED
	restoring   = coppicev1.SessionState_SESSION_STATE_RESTORING
	rollingBack = coppicev1.SessionState_SESSION_STATE_ROLLING_BACK
	moving      = coppicev1.SessionState_SESSION_STATE_MOVING
	failed      = coppicev1.SessionState_SESSION_STATE_FAILED
)

const (
	opCreate   = recordv1.OperationKind_OPERATION_KIND_CREATE
	opPause    = recordv1.OperationKind_OPERATION_KIND_PAUSE
	opResume   = recordv1.OperationKind_OPERATION_KIND_RESUME
	opSnapshot = recordv1.OperationKind_OPERATION_KIND_SNAPSHOT
	opSuspend  = recordv1.OperationKind_OPERATION_KIND_SUSPEND
	opRestore  = recordv1.OperationKind_OPERATION_KIND_RESTORE
	opRollback = recordv1.OperationKind_OPERATION_KIND_ROLLBACK
	opSalvage  = recordv1.OperationKind_OPERATION_KIND_SALVAGE
	opRecover  = recordv1.OperationKind_OPERATION_KIND_RECOVER
	opResize   = recordv1.OperationKind_OPERATION_KIND_RESIZE
	opMove     = recordv1.OperationKind_OPERATION_KIND_MOVE
)

// transition is one row of the state machine.
type transition struct {
	verb       string
	from       []state
	during, to state
	// steps can each be repeated, so whoever takes over starts from the first.
	steps []step
	event coppicev1.EventType
}

type step struct {
	name string
	do   func(*run, context.Context) error
}

var (
	pauseStep  = step{"pause", (*run).pause}
	resumeStep = step{"resume", (*run).resume}
	takeStep   = step{"take", (*run).take}
	uploadStep = step{"upload", (*run).upload}
	startStep  = step{"start", (*run).start}
)

// together runs two steps side by side, each to its end.
func together(a, b step) step {
	return step{a.name + " and " + b.name, func(r *run, ctx context.Context) error {
		first := make(chan error, 1)
		go func() { first <- r.observeStep(ctx, a) }()
		second := r.observeStep(ctx, b)
		return cmp.Or(<-first, second)
	}}
}

// machine is the whole state machine. If a step fails the session returns to the
// state that it came from. Delete is not here: it works from every state, at
// once. A move or a recovery of a paused session ends paused. Beyond these rows,
// a session with a sandbox follows what its node
// reports: paused, running, or failed when sandbox or node is gone.
var machine = map[recordv1.OperationKind]transition{
	opCreate: {
		verb: "create", during: creating, to: running,
		steps: []step{startStep},
		event: coppicev1.EventType_EVENT_TYPE_CREATED,
	},
	opPause: {
		verb: "pause", from: []state{running}, during: pausing, to: paused,
		steps: []step{pauseStep},
		event: coppicev1.EventType_EVENT_TYPE_PAUSED,
	},
	opResume: {
		verb: "resume", from: []state{paused}, during: resuming, to: running,
		steps: []step{resumeStep},
		event: coppicev1.EventType_EVENT_TYPE_RESUMED,
	},
	opSnapshot: {
		verb: "snapshot", from: []state{running, paused}, during: unchanged, to: unchanged,
		steps: []step{takeStep},
		event: coppicev1.EventType_EVENT_TYPE_SNAPSHOT_CREATED,
	},
	opSuspend: {
		verb: "suspend", from: []state{running, paused}, during: suspending, to: suspended,
		steps: []step{pauseStep, takeStep, uploadStep},
		event: coppicev1.EventType_EVENT_TYPE_SUSPENDED,
	},
	opRestore: {
		verb: "restore", from: []state{suspended, failed}, during: restoring, to: running,
		steps: []step{startStep},
		event: coppicev1.EventType_EVENT_TYPE_RESTORED,
	},
	opRollback: {
		verb: "roll back", from: []state{running, paused, suspended, failed}, during: rollingBack, to: running,
		steps: []step{pauseStep, together(takeStep, startStep)},
		event: coppicev1.EventType_EVENT_TYPE_ROLLED_BACK,
	},
	opSalvage: {
		verb: "salvage", from: []state{failed}, during: unchanged, to: unchanged,
		steps: []step{takeStep},
		event: coppicev1.EventType_EVENT_TYPE_FAILED,
	},
	opRecover: {
		verb: "recover", from: []state{failed}, during: restoring, to: running,
		steps: []step{startStep},
		event: coppicev1.EventType_EVENT_TYPE_RECOVERED,
	},
	opResize: {
		verb: "resize", from: []state{running, paused, suspended, failed}, during: restoring, to: running,
		steps: []step{pauseStep, takeStep, startStep},
		event: coppicev1.EventType_EVENT_TYPE_RESTORED,
	},
	opMove: {
		verb: "move", from: []state{running, paused}, during: moving, to: running,
		steps: []step{pauseStep, takeStep, uploadStep, startStep},
		event: coppicev1.EventType_EVENT_TYPE_MOVED,
	},
}

// allows says why the session's state forbids the transition, and what to do.
func (t transition) allows(session *store.Session) error {
	if slices.Contains(t.from, session.GetState()) {
		return nil
	}
	return forbidden(t.verb, session)
}

func forbidden(verb string, session *store.Session) error {
	advice := map[state]string{
		paused:    "resume it instead",
		suspended: "restore it first",
		failed:    session.GetStateReason(),
	}[session.GetState()]
	name := strings.ToLower(strings.TrimPrefix(session.GetState().String(), "SESSION_STATE_"))
	return status.Errorf(codes.FailedPrecondition, "cannot %s session %s, which is %s: %s", verb, session.GetId(), name, advice)
}

func hasSandbox(s state) bool { return s == running || s == paused }
