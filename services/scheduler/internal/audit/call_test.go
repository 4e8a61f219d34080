package audit

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/enum"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/auth"
	"github.com/coppice/coppice/services/scheduler/internal/store"
	"github.com/coppice/coppice/services/scheduler/internal/store/approvalstore"
)

var (
	box       = &store.Session{Session: &v1.Session{Id: "ses1", Name: "box", Project: "web"}}
	admin     = &v1.Caller{Organisation: "acme", KeyId: "key1", Role: v1.Role_ROLE_ADMIN}
	errDenied = status.Error(codes.PermissionDenied, "no")
)

// fakeStore has the session box, and every approval belongs to it.
type fakeStore struct{}

func (fakeStore) Session(_ context.Context, _, idOrName string) (*store.Session, error) {
	if idOrName != box.GetName() {
		return nil, store.SessionNotFound(idOrName)
	}
	return box, nil
}

func (fakeStore) Approval(_ context.Context, _, id string) (*approvalstore.Approval, error) {
	return &approvalstore.Approval{Approval: &v1.Approval{Id: id, SessionId: box.GetId(), Project: box.GetProject()}}, nil
}

type fakeLog struct {
	records []*v1.AuditRecord
	// summary has "HOW ORGANISATION OUTCOME" for each record.
	summary  []string
	writeErr error
}

func (l *fakeLog) add(how, org string, r *v1.AuditRecord) {
	l.records, l.summary = append(l.records, r), append(l.summary, how+" "+org+" "+enum.Name(r.GetOutcome()))
}

func (l *fakeLog) Enqueue(org string, r *v1.AuditRecord) { l.add("queued", org, r) }

func (l *fakeLog) Write(_ context.Context, org string, r *v1.AuditRecord) error {
	if l.writeErr == nil {
		l.add("written", org, r)
	}
	return l.writeErr
}

func newAuditor() (*Auditor, *fakeLog) {
	log := &fakeLog{}
	return NewAuditor(log, fakeStore{}, false), log
}

func start(a *Auditor, caller *v1.Caller, method string, req proto.Message) *Call {
	c := a.Start(context.Background(), caller, method)
	c.SetRequest(req)
	return c
}

func TestARecordSaysWhoDidWhatAndWhy(t *testing.T) {
	a, log := newAuditor()
	ctx := metadata.NewIncomingContext(t.Context(), metadata.Pairs("coppice-reason", "ticket 7"))
	req, decision := &v1.CreateSnapshotRequest{RequestId: "r1", Session: "box", Name: "before"}, &v1.Decision{Verdict: v1.Verdict_VERDICT_ALLOW}
	c := a.Start(ctx, admin, v1.SnapshotService_CreateSnapshot_FullMethodName)
	c.SetRequest(req)
	c.SetSession(box)
	c.SetDecision(decision, "apr1")
	require.NoError(t, c.RecordIntent(ctx))
	c.Finish(ctx, &v1.CreateSnapshotResponse{Snapshot: &v1.Snapshot{Id: "snp1"}}, nil)

	want := &v1.AuditRecord{Caller: admin, ApiMethod: "SnapshotService/CreateSnapshot", Reason: "ticket 7", RequestId: "r1"}
	assert.True(t, proto.Equal(want, Origin(ctx, admin, v1.SnapshotService_CreateSnapshot_FullMethodName, req)))
	proto.Merge(want, &v1.AuditRecord{
		Action: v1.AuditAction_AUDIT_ACTION_CALL, Outcome: v1.AuditOutcome_AUDIT_OUTCOME_SUCCEEDED,
		SessionId: "ses1", Project: "web", Target: "name=before snapshot=snp1", Decision: decision, ApprovalId: "apr1",
	})
	require.Equal(t, []string{"queued acme succeeded"}, log.summary)
	assert.True(t, proto.Equal(want, log.records[0]), log.records[0])
}

func TestAReadIsRecordedOnlyIfItIsRefused(t *testing.T) {
	a, log := newAuditor()
	get := func(caller *v1.Caller, session *store.Session, err error) {
		c := start(a, caller, v1.SessionService_GetSession_FullMethodName, &v1.GetSessionRequest{Session: "box"})
		c.SetSession(session)
		c.Finish(t.Context(), nil, err)
	}
	get(admin, box, nil)
	get(admin, nil, store.SessionNotFound("box"))
	require.Empty(t, log.summary)

	get(admin, nil, errDenied)
	get(&v1.Caller{Organisation: "acme", Project: "other"}, box, store.SessionNotFound("box"))
	require.Equal(t, []string{"queued acme refused", "queued acme refused"}, log.summary)
	for _, r := range log.records {
		assert.Equal(t, "ses1", r.GetSessionId())
	}
}

func TestAnAdministrativeChangeIsRecordedBeforeAndAfter(t *testing.T) {
	a, log := newAuditor()
	operator := &v1.Caller{Organisation: auth.OperatorOrganisation, Role: v1.Role_ROLE_ADMIN}
	c := start(a, operator, v1.KeyService_CreateKey_FullMethodName, &v1.CreateKeyRequest{Organisation: "acme"})
	require.NoError(t, c.RecordIntent(t.Context()))
	c.Finish(t.Context(), &v1.CreateKeyResponse{}, nil)
	assert.Equal(t, []string{"written default begun", "written acme succeeded", "written default succeeded"}, log.summary)
}

func TestAFailedLogStopsAChangeButLosesNoOutcome(t *testing.T) {
	a, log := newAuditor()
	c := start(a, admin, v1.TeamService_SetUser_FullMethodName, &v1.SetUserRequest{})
	require.NoError(t, c.RecordIntent(t.Context()))
	log.writeErr = errors.New("the log is full")
	c.Finish(t.Context(), &v1.SetUserResponse{}, nil)
	assert.Equal(t, []string{"written acme begun", "queued acme succeeded"}, log.summary)
	assert.ErrorIs(t, start(a, admin, v1.TeamService_SetUser_FullMethodName, &v1.SetUserRequest{}).RecordIntent(t.Context()), log.writeErr)
}

func TestASecretsChangeIsRecordedHereOnlyIfItFails(t *testing.T) {
	a, log := newAuditor()
	for _, err := range []error{nil, errors.New("the vault is down")} {
		c := start(a, admin, v1.SecretService_SetSecret_FullMethodName, &v1.SetSecretRequest{})
		require.NoError(t, c.RecordIntent(t.Context()))
		c.Finish(t.Context(), nil, err)
	}
	assert.Equal(t, []string{"queued acme failed"}, log.summary)
}

func TestAnAnswerNamesTheApprovalsSessionIfTheCallerCanSeeIt(t *testing.T) {
	for project, want := range map[string]string{"web": "ses1", "other": ""} {
		a, log := newAuditor()
		c := start(a, &v1.Caller{Organisation: "acme", Project: project}, v1.ApprovalService_Approve_FullMethodName, &v1.ApproveRequest{Id: "apr1"})
		require.NoError(t, c.RecordIntent(t.Context()))
		c.Finish(t.Context(), nil, errDenied)
		assert.Equal(t, want, log.records[1].GetSessionId())
		assert.Equal(t, "apr1", log.records[1].GetApprovalId())
		assert.Empty(t, log.records[1].GetTarget())
	}
}

func TestCallsThatCouldFloodTheLogAreSampled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for err, want := range map[error]int{nil: 2, status.Error(codes.Unauthenticated, "revoked"): 2, errDenied: 90} {
			a, log := newAuditor()
			for range 90 {
				start(a, admin, v1.ProcessService_WriteInput_FullMethodName, &v1.WriteInputRequest{}).Finish(t.Context(), nil, err)
				time.Sleep(time.Second)
			}
			assert.Len(t, log.records, want, err)
		}
	})
}

func TestAnErrorDoesNotRevealACommandLine(t *testing.T) {
	a, log := newAuditor()
	req := &v1.StartProcessRequest{Command: &v1.Command{Args: []string{"TOKEN=secret curl"}}}
	start(a, admin, v1.ProcessService_StartProcess_FullMethodName, req).Finish(t.Context(), nil, status.Error(codes.NotFound, "no program TOKEN=secret curl"))
	assert.Equal(t, "NotFound", log.records[0].GetError())
	assert.NotContains(t, log.records[0].String(), "secret")
}

// fakeStream receives the same request every time.
type fakeStream struct {
	grpc.ServerStream
	req proto.Message
}

func (fakeStream) Context() context.Context { return context.Background() }
func (fakeStream) SendMsg(any) error        { return nil }

func (s fakeStream) RecvMsg(req any) error {
	proto.Merge(req.(proto.Message), s.req)
	return nil
}

func TestWhenAStreamIsRecorded(t *testing.T) {
	open := func(upload bool) (*Stream, *fakeLog) {
		a, log := newAuditor()
		s := a.Start(t.Context(), admin, v1.FileService_ReadFile_FullMethodName).WrapStream(fakeStream{req: &v1.ReadFileRequest{}}, upload)
		require.NoError(t, s.RecvMsg(&v1.ReadFileRequest{}))
		for range 2 {
			require.NoError(t, s.SendMsg(&v1.ReadFileResponse{}))
		}
		return s, log
	}
	s, log := open(false)
	assert.Equal(t, []string{"queued acme succeeded"}, log.summary, "a download is recorded at its first response")
	s.Finish(context.Canceled)
	assert.Len(t, log.summary, 1)

	s, log = open(false)
	s.Finish(status.Error(codes.Unauthenticated, "revoked"))
	assert.Equal(t, []string{"queued acme succeeded", "queued acme refused"}, log.summary)

	s, log = open(true)
	s.Finish(context.Canceled)
	assert.Equal(t, []string{"queued acme failed"}, log.summary, "an upload is recorded at its end")
}

func TestAStreamThatWasRefusedUnreadStillHasItsTarget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, log := newAuditor()
		req := &v1.RunProcessRequest{Session: "box", Command: &v1.Command{Args: []string{"reboot"}}}
		a.Start(t.Context(), admin, v1.ProcessService_RunProcess_FullMethodName).WrapStream(fakeStream{req: req}, false).Finish(errDenied)
		assert.Equal(t, "program=reboot arguments=0", log.records[0].GetTarget())
		assert.Equal(t, "ses1", log.records[0].GetSessionId())
	})
}
