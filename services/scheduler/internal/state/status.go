package state

import (
	"cmp"
	"slices"

	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// The causes of a pause or a suspend.
const (
	ByCaller      = recordv1.PauseCause_PAUSE_CAUSE_CALLER
	ByIdleness    = recordv1.PauseCause_PAUSE_CAUSE_IDLE
	ByDeadline    = recordv1.PauseCause_PAUSE_CAUSE_DEADLINE
	ByShutdown    = recordv1.PauseCause_PAUSE_CAUSE_SHUTDOWN
	ByRevokedKey  = recordv1.PauseCause_PAUSE_CAUSE_KEY_REVOKED
	ByNode        = recordv1.PauseCause_PAUSE_CAUSE_NODE
	ByLostRecords = recordv1.PauseCause_PAUSE_CAUSE_RECORD_LOST
)

// The causes of a failure.
const (
	NodeSilent     = recordv1.FailureCause_FAILURE_CAUSE_NODE_SILENT
	CrashedUnsaved = recordv1.FailureCause_FAILURE_CAUSE_CRASHED_UNSAVED
	Crashed        = recordv1.FailureCause_FAILURE_CAUSE_CRASHED
	SandboxMissing = recordv1.FailureCause_FAILURE_CAUSE_SANDBOX_MISSING
	KeyRevoked     = recordv1.FailureCause_FAILURE_CAUSE_KEY_REVOKED
)

// RevokedKeyReason is the reason that callers see for ByRevokedKey.
const RevokedKeyReason = "the organisation's encryption key was revoked"

// Status is the whole state of a session.
type Status struct {
	// State is never a transient one, except Creating.
	State State
	// Pause is why the session is paused or suspended. A failed session keeps ByCaller.
	Pause recordv1.PauseCause
	// Failure is why the session has failed.
	Failure recordv1.FailureCause
	// Recovery is set while a failed session is being brought back automatically.
	Recovery *recordv1.Recovery
	// Reason is text for people. No decision depends on it.
	Reason string
}

// HasSandbox reports whether a session in that state has a sandbox on a node.
func HasSandbox(s State) bool { return s == Running || s == Paused }

// Stranded reports whether the session has failed while its node may still have newer work
// than any snapshot. The sandbox and its disk must then not be destroyed.
func (s Status) Stranded() bool { return s.Failure == NodeSilent || s.Failure == CrashedUnsaved }

// NeedsNode reports whether the session relies on its node for a sandbox, or for that sandbox's disk.
func (s Status) NeedsNode() bool { return HasSandbox(s.State) || s.Stranded() }

// WakesForStreams reports whether an open output stream wakes the session. Otherwise the
// stream waits for somebody else to do so.
func (s Status) WakesForStreams() bool { return s.Pause == ByIdleness || s.Pause == ByShutdown }

// PausedByNode reports whether the node has paused the sandbox by itself, as it does when its disk is full.
func (s Status) PausedByNode() bool { return s.State == Paused && s.Pause == ByNode }

// Recovering reports whether a failed session has recovery attempts left.
func (s Status) Recovering() bool {
	return s.Recovery != nil && s.Recovery.GetAttempts() < MaxRecoveryAttempts
}

// Of reads a session's status. During an operation it is the status from before the operation.
//
// Version 1 of the record stores the most important causes as flags, and not every record has
// the enums. So a flag always takes precedence. Only this function and writeTo use the flags.
func Of(session *store.Session) Status {
	r := session.Record
	s := Status{State: cmp.Or(r.GetOperation().GetFrom(), session.GetState()), Recovery: r.GetRecovery(), Reason: session.GetStateReason()}
	switch {
	case r.GetPausedByCaller():
		s.Pause = ByCaller
	case session.GetSuspendedForShutdown():
		s.Pause = ByShutdown
	case r.GetWakesForStreams():
		s.Pause = ByIdleness
	case slices.Contains(causesWithoutFlag[s.State], r.GetPauseCause()):
		s.Pause = r.GetPauseCause()
	case s.State == Paused || s.State == Suspended:
		s.Pause = causeFromReason(s)
	}
	if s.State == Failed {
		if s.Failure = cmp.Or(r.GetFailureCause(), Crashed); s.Stranded() != r.GetStranded() {
			s.Failure = map[bool]recordv1.FailureCause{true: NodeSilent, false: Crashed}[r.GetStranded()]
		}
	}
	return s
}

// causesWithoutFlag lists, for each state, the causes that only the enum stores.
var causesWithoutFlag = map[State][]recordv1.PauseCause{
	Paused:    {ByNode, ByRevokedKey, ByLostRecords},
	Suspended: {ByNode, ByRevokedKey, ByLostRecords, ByCaller, ByDeadline},
}

// CauseOf returns the cause of a pause or suspend that is under way. It also migrates an
// operation that was written before the cause was stored.
func CauseOf(op *recordv1.Operation) recordv1.PauseCause {
	switch {
	case op.GetPauseCause() != recordv1.PauseCause_PAUSE_CAUSE_UNSPECIFIED:
		return op.GetPauseCause()
	case op.GetIfIdleFor() != nil:
		return ByIdleness
	case op.GetReason() == RevokedKeyReason:
		return ByRevokedKey
	case op.GetReason() != "":
		return ByDeadline
	default:
		return ByCaller
	}
}

// causeFromReason migrates a record that was written before the cause was stored.
func causeFromReason(s Status) recordv1.PauseCause {
	switch {
	case s.Reason == RevokedKeyReason:
		return ByRevokedKey
	case s.State == Suspended:
		return ByCaller
	case s.Reason != "":
		return ByNode
	default:
		return ByLostRecords
	}
}

func (s Status) writeTo(session *store.Session) {
	r := session.Record
	session.State, session.StateReason, session.SuspendedForShutdown = s.State, s.Reason, s.Pause == ByShutdown
	r.PauseCause, r.FailureCause, r.Recovery = s.Pause, s.Failure, s.Recovery
	r.PausedByCaller, r.WakesForStreams, r.Stranded = s.Pause == ByCaller && s.State != Suspended, s.WakesForStreams(), s.Stranded()
}
