package state

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

func sessionIn(s Status) *store.Session {
	session := store.NewSession(&recordv1.Session{Session: &coppicev1.Session{Id: "s"}})
	s.writeTo(session)
	return session
}

func TestAForbiddenTransitionChangesNothing(t *testing.T) {
	for _, c := range []struct {
		from    State
		trigger Trigger
		to      State
		code    codes.Code
	}{
		{Suspended, Pause, Paused, codes.FailedPrecondition},
		{Suspended, NodeReported, Running, codes.FailedPrecondition},
		{Paused, Restore, Running, codes.FailedPrecondition},
		{Running, Recover, Running, codes.FailedPrecondition},
		{Running, Pause, Suspended, codes.Internal},
		{Running, Snapshot, Paused, codes.Internal},
	} {
		session := sessionIn(Status{State: c.from})
		before := proto.CloneOf(session.Record)
		assert.Equal(t, c.code, status.Code(Transition(session, c.trigger, Status{State: c.to})), "%+v", c)
		assert.True(t, proto.Equal(before, session.Record), "%+v", c)
	}
}

func TestAnOperationLeavesTheStatusAloneUntilItIsCommitted(t *testing.T) {
	before := Status{State: Paused, Pause: ByIdleness, Reason: "idle"}
	session := sessionIn(before)
	require.NoError(t, Begin(session, Suspend, &recordv1.Operation{}))
	assert.Equal(t, Suspending, session.GetState())
	assert.Equal(t, before, Of(session))
	assert.Error(t, Begin(session, Resume, &recordv1.Operation{}))
	assert.Error(t, Transition(session, NodeReported, Status{State: Running}))

	End(session)
	assert.Equal(t, Paused, session.GetState())
	assert.Equal(t, before, Of(session))
}

func TestEveryCauseIsReadBackWhateverTheReasonSays(t *testing.T) {
	for _, reason := range []string{"", "some text", RevokedKeyReason} {
		var all []Status
		for number := range int32(len(recordv1.PauseCause_name) - 1) {
			cause := recordv1.PauseCause(number + 1)
			all = append(all, Status{State: Suspended, Pause: cause, Reason: reason})
			if cause != ByDeadline { // A deadline only suspends.
				all = append(all, Status{State: Paused, Pause: cause, Reason: reason})
			}
		}
		for number := range int32(len(recordv1.FailureCause_name) - 1) {
			all = append(all, Status{State: Failed, Failure: recordv1.FailureCause(number + 1), Reason: reason})
		}
		for _, s := range all {
			assert.Equal(t, s, Of(sessionIn(s)))
		}
	}
}

func TestARecordWithoutCausesIsReadFromItsFlags(t *testing.T) {
	in := func(state State, reason string) *coppicev1.Session {
		return &coppicev1.Session{State: state, StateReason: reason}
	}
	for _, c := range []struct {
		record  *recordv1.Session
		pause   recordv1.PauseCause
		failure recordv1.FailureCause
	}{
		{record: &recordv1.Session{Session: in(Running, "it came back")}},
		{record: &recordv1.Session{Session: in(Paused, ""), PausedByCaller: true}, pause: ByCaller},
		{record: &recordv1.Session{Session: in(Paused, "it was idle"), WakesForStreams: true}, pause: ByIdleness},
		{record: &recordv1.Session{Session: in(Paused, "the disk is full")}, pause: ByNode},
		{record: &recordv1.Session{Session: in(Paused, "the organisation's encryption key was revoked")}, pause: ByRevokedKey},
		{record: &recordv1.Session{Session: in(Suspended, "")}, pause: ByCaller},
		{record: &recordv1.Session{Session: in(Failed, "node a stopped reporting"), Stranded: true}, failure: NodeSilent},
		{record: &recordv1.Session{Session: in(Failed, "it crashed"), PausedByCaller: true}, pause: ByCaller, failure: Crashed},
		// During a rolling upgrade, a scheduler that knows only the flags can leave a cause behind.
		{record: &recordv1.Session{Session: in(Running, ""), PauseCause: ByIdleness, FailureCause: NodeSilent}},
		{record: &recordv1.Session{Session: in(Paused, "the disk is full"), PauseCause: ByIdleness}, pause: ByNode},
		{record: &recordv1.Session{Session: in(Paused, "the disk is full"), PauseCause: ByDeadline}, pause: ByNode},
		{record: &recordv1.Session{Session: in(Failed, ""), FailureCause: Crashed, Stranded: true}, failure: NodeSilent},
		{record: &recordv1.Session{Session: in(Failed, ""), FailureCause: CrashedUnsaved}, failure: Crashed},
	} {
		got := Of(store.NewSession(c.record))
		assert.Equal(t, c.pause, got.Pause, "%v", c.record)
		assert.Equal(t, c.failure, got.Failure, "%v", c.record)
	}
}

func TestAnOperationWithoutACauseIsReadFromItsOtherFields(t *testing.T) {
	assert.Equal(t, ByCaller, CauseOf(&recordv1.Operation{}))
	assert.Equal(t, ByIdleness, CauseOf(&recordv1.Operation{Reason: "it was idle", IfIdleFor: durationpb.New(time.Minute)}))
	assert.Equal(t, ByDeadline, CauseOf(&recordv1.Operation{Reason: "its deadline has come"}))
	assert.Equal(t, ByRevokedKey, CauseOf(&recordv1.Operation{Reason: "the organisation's encryption key was revoked"}))
}

func TestOnlyThisPackageChangesAStatus(t *testing.T) {
	fields := []string{"State", "StateReason", "SuspendedForShutdown", "Stranded", "PausedByCaller", "WakesForStreams", "PauseCause", "FailureCause", "Recovery", "Operation"}
	files, err := filepath.Glob("../*/*.go")
	require.NoError(t, err)
	require.NotEmpty(t, files)
	positions := token.NewFileSet()
	for _, name := range files {
		if strings.HasPrefix(name, "../state/") || strings.HasSuffix(name, "_test.go") {
			continue
		}
		file, err := parser.ParseFile(positions, name, nil, parser.SkipObjectResolution)
		require.NoError(t, err)
		for node := range ast.Preorder(file) {
			if assignment, ok := node.(*ast.AssignStmt); ok {
				for _, target := range assignment.Lhs {
					// By convention, a session's record is in a variable called session, or in its field Record.
					if field, ok := target.(*ast.SelectorExpr); ok && slices.Contains(fields, field.Sel.Name) {
						assert.NotRegexp(t, `(?i)(session|record|stored)$`, types.ExprString(field.X), "%s: use state.Transition", positions.Position(field.Pos()))
					}
				}
			}
		}
	}
}
