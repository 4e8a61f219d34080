package admission

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/approval"
	"github.com/coppice/coppice/internal/policy"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/approvals"
	"github.com/coppice/coppice/services/scheduler/internal/store"
	"github.com/coppice/coppice/services/scheduler/internal/store/policystore"
)

var developer = &v1.Caller{Organisation: "acme", KeyId: "key1", Role: v1.Role_ROLE_DEVELOPER}

// fixture fakes all that a Controller depends on. By default, an approver allows every request.
type fixture struct {
	session  *store.Session
	policies policystore.Policies
	template *v1.Template
	answer   *v1.Decision
	// duringWait runs while a request waits for approval.
	duringWait          func()
	isRepeat            bool
	policiesErr, keyErr error

	sessionReads int
	asked        []approvals.Request
	actors       []string
}

// newFixture gives the organisation a ceiling with a verdict for one action.
func newFixture(action, verdict string) *fixture {
	f := &fixture{
		session:    &store.Session{Session: &v1.Session{Id: "ses1", Organisation: "acme"}},
		answer:     &v1.Decision{Verdict: v1.Verdict_VERDICT_ALLOW, Rule: approval.ApprovedRule},
		duringWait: func() {},
	}
	f.setCeiling(action, verdict)
	return f
}

func (f *fixture) setCeiling(action, verdict string) {
	f.policies.Ceiling = &v1.Policy{Source: fmt.Sprintf("package test\n%s_decision := {\"verdict\": %q, \"rule\": \"test\"}", action, verdict)}
}

func (f *fixture) Session(_ context.Context, _, idOrName string) (*store.Session, error) {
	if f.sessionReads++; f.session == nil {
		return nil, store.SessionNotFound(idOrName)
	}
	return f.session, nil
}

func (f *fixture) ForSession(context.Context, *v1.Session) (policystore.Policies, error) {
	return f.policies, f.policiesErr
}

func (f *fixture) admit(caller *v1.Caller, req proto.Message) (Result, error) {
	c := Controller{
		Store:    f,
		Policies: f,
		AwaitApproval: func(_ context.Context, req approvals.Request) (*v1.Decision, string, error) {
			f.asked = append(f.asked, req)
			req.OnWait("apr1")
			f.duringWait()
			return f.answer, "apr1", nil
		},
		CheckKey: func(context.Context, string) error { return f.keyErr },
		IsRepeat: func(context.Context, string, proto.Message) bool { return f.isRepeat },
		RecordActor: func(_ context.Context, _ *store.Session, keyID string) error {
			f.actors = append(f.actors, keyID)
			return nil
		},
		Template: func(context.Context, string, string) (*v1.Template, error) { return f.template, nil },
	}
	session := f.session
	if _, creates := req.(*v1.CreateSessionRequest); creates {
		session = nil
	}
	return c.Admit(context.Background(), caller, req, session)
}

func run(args ...string) *v1.RunProcessRequest {
	return &v1.RunProcessRequest{Session: "ses1", Command: &v1.Command{Args: args}}
}

func TestAnAllowedCommandReadsNoSessionAndRecordsItsActor(t *testing.T) {
	f := newFixture(policy.Command, "allow")
	token := &v1.Caller{KeyId: "token", ParentKeyId: "key1", SessionId: "ses1", Role: v1.Role_ROLE_DEVELOPER}
	result, err := f.admit(token, run("ls"))
	require.NoError(t, err)
	assert.True(t, policy.Allows(result.Decision))
	assert.Same(t, f.session, result.Session)
	assert.Zero(t, f.sessionReads)
	assert.Equal(t, []string{"key1"}, f.actors)
}

func TestADenialIsReturnedForTheAuditLog(t *testing.T) {
	f := newFixture(policy.Command, "deny")
	result, err := f.admit(developer, run("ls"))
	assert.Equal(t, codes.PermissionDenied, status.Code(err))
	assert.True(t, policy.Denies(result.Decision))
	assert.Equal(t, "test", result.Decision.GetRule())
	assert.Empty(t, f.actors)
}

func TestInputIsNotCheckedButRecordsItsActor(t *testing.T) {
	f := newFixture(policy.Command, "deny")
	_, err := f.admit(developer, &v1.WriteInputRequest{Session: "ses1"})
	require.NoError(t, err)
	assert.Equal(t, []string{"key1"}, f.actors)
}

func TestPoliciesDoNotApplyToThePlatformKey(t *testing.T) {
	f, suspend := newFixture(policy.Lifecycle, "deny"), &v1.SuspendSessionRequest{Session: "ses1"}
	_, err := f.admit(&v1.Caller{Role: v1.Role_ROLE_PLATFORM}, suspend)
	assert.NoError(t, err)
	_, err = f.admit(&v1.Caller{Role: v1.Role_ROLE_ADMIN}, suspend)
	assert.Equal(t, codes.PermissionDenied, status.Code(err))
}

func TestACommandIsRefusedIfItsPoliciesCannotBeEvaluated(t *testing.T) {
	for message, breakIt := range map[string]func(*fixture){
		"the database is down": func(f *fixture) { f.policiesErr = errors.New("the database is down") },
		"denied by policy":     func(f *fixture) { f.policies.Ceiling.Source = "not Rego" },
		"has been deleted":     func(f *fixture) { f.session.Egress = &v1.Egress{Policy: "gone"} },
		"there is no session":  func(f *fixture) { f.session = nil },
	} {
		f := newFixture(policy.Command, "allow")
		breakIt(f)
		_, err := f.admit(developer, run("ls"))
		assert.ErrorContains(t, err, message)
	}
}

func TestASessionWhosePolicyWasDeletedCanBeDeleted(t *testing.T) {
	f := newFixture(policy.Command, "allow")
	f.session.Egress = &v1.Egress{Policy: "gone"}
	_, err := f.admit(developer, &v1.DeleteSessionRequest{Session: "ses1"})
	assert.NoError(t, err)
}

func TestAnApprovedCallGetsTheSessionAsItIsAfterTheWait(t *testing.T) {
	f := newFixture(policy.Command, "ask")
	f.duringWait = func() { f.session = &store.Session{Session: &v1.Session{Id: "ses1", Generation: 2}} }
	result, err := f.admit(developer, run("rm", "a file"))
	require.NoError(t, err)
	require.Len(t, f.asked, 1)
	assert.Equal(t, "run rm 'a file'", f.asked[0].GetRequest().GetSummary())
	assert.Equal(t, Result{Session: f.session, Decision: f.answer, ApprovalID: "apr1"}, result)
}

func TestWhatRefusesACallAfterItsWait(t *testing.T) {
	for name, c := range map[string]struct {
		duringWait func(*fixture)
		want       codes.Code
	}{
		"a denial":          {func(f *fixture) { f.answer = policy.Deny(approval.DeniedRule, "no") }, codes.PermissionDenied},
		"an expiry":         {func(f *fixture) { f.answer = policy.Deny(approval.ExpiredRule, "late") }, codes.DeadlineExceeded},
		"a revoked key":     {func(f *fixture) { f.keyErr = status.Error(codes.Unauthenticated, "revoked") }, codes.Unauthenticated},
		"a stricter policy": {func(f *fixture) { f.setCeiling(policy.Command, "deny") }, codes.PermissionDenied},
		"a deleted session": {func(f *fixture) { f.session = nil }, codes.NotFound},
	} {
		f := newFixture(policy.Command, "ask")
		f.duringWait = func() { c.duringWait(f) }
		result, err := f.admit(developer, run("ls"))
		assert.Equal(t, c.want, status.Code(err), name)
		assert.Equal(t, "apr1", result.ApprovalID, name)
	}
}

func TestAnApprovalDoesNotPassToAnotherSessionWithTheSameName(t *testing.T) {
	f := newFixture(policy.Command, "ask")
	f.duringWait = func() { f.session = &store.Session{Session: &v1.Session{Id: "ses2"}} }
	_, err := f.admit(developer, run("ls"))
	require.NoError(t, err)
	require.Len(t, f.asked, 2)
	assert.Equal(t, "ses2", f.asked[1].Session.GetId())
}

func TestARepeatedLifecycleCallNeedsNoApproval(t *testing.T) {
	f, req := newFixture(policy.Lifecycle, "ask"), &v1.DeleteSessionRequest{RequestId: "r1", Session: "ses1"}
	f.isRepeat = true
	_, err := f.admit(developer, req)
	require.NoError(t, err)
	f.session = nil
	_, err = f.admit(developer, req)
	require.NoError(t, err)
	assert.Empty(t, f.asked)
}

func TestACreateIsCheckedForItsTemplatesCommands(t *testing.T) {
	f := newFixture(policy.Command, "deny")
	f.template = &v1.Template{Defaults: &v1.TemplateDefaults{StartArgs: []string{"server"}}}
	_, err := f.admit(developer, &v1.CreateSessionRequest{})
	assert.Equal(t, codes.PermissionDenied, status.Code(err))
	_, err = f.admit(developer, &v1.CreateSessionRequest{Bare: true})
	assert.NoError(t, err)
}

func TestARelativePathMayNotLeaveTheHomeDirectory(t *testing.T) {
	for path, want := range map[string]codes.Code{"a/../b": codes.OK, "/a/../../etc": codes.OK, "a/../../etc": codes.PermissionDenied, "~/..": codes.PermissionDenied} {
		_, err := newFixture(policy.File, "allow").admit(developer, &v1.RemoveFileRequest{Session: "ses1", Location: &v1.Location{Path: path}})
		assert.Equal(t, want, status.Code(err), path)
	}
}

func TestApproversSeeTheNamesOfVariablesButNotTheirValues(t *testing.T) {
	f := newFixture(policy.Lifecycle, "ask")
	_, err := f.admit(developer, &v1.CreateSessionRequest{Env: map[string]string{"COLOUR": "hunter2"}})
	require.NoError(t, err)
	assert.Contains(t, f.asked[0].GetRequest().String(), "COLOUR")
	assert.NotContains(t, f.asked[0].GetRequest().String(), "hunter2")
}

func TestARetryHasTheSameFingerprint(t *testing.T) {
	retry := run("ls")
	retry.RequestId, retry.Session = "another", "by-name"
	assert.Equal(t, fingerprint(run("ls")), fingerprint(retry))
	assert.NotEqual(t, fingerprint(run("ls")), fingerprint(run("ls", "-l")))
}
