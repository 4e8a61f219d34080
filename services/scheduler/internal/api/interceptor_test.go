package api

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/apikey"
	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/testbed"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/admission"
	"github.com/coppice/coppice/services/scheduler/internal/audit"
	"github.com/coppice/coppice/services/scheduler/internal/auth"
	"github.com/coppice/coppice/services/scheduler/internal/store"
	"github.com/coppice/coppice/services/scheduler/internal/store/approvalstore"
	"github.com/coppice/coppice/services/scheduler/internal/store/policystore"
)

// interceptorFixture runs the interceptor on a real Redis, with a session called "box". It is
// also the audit log, and the transport that collects response headers.
type interceptorFixture struct {
	grpc.ServerTransportStream
	*interceptor
	t        *testing.T
	session  *store.Session
	outcomes []v1.AuditOutcome
	logErr   error
	headers  metadata.MD
}

func newInterceptorFixture(t *testing.T) *interceptorFixture {
	db, err := store.Open(testbed.StartRedis(t, "appendonly no").Settings())
	require.NoError(t, err)
	t.Cleanup(func() { _ = db.Close() })
	require.NoError(t, db.EnsureOrganisation(t.Context(), "acme"))
	f := &interceptorFixture{t: t, session: store.NewSession(&recordv1.Session{Session: &v1.Session{Organisation: "acme", Id: ids.Session.New(), Name: "box"}})}
	f.interceptor = &interceptor{store: db, auth: auth.NewChecker(db, db.Keys), auditor: audit.NewAuditor(f, approvalstore.Store{Store: db}, false), admission: &admission.Controller{Store: db, Policies: db.Policies}}
	f.setLoss(nil)
	return f
}

func (f *interceptorFixture) Enqueue(_ string, r *v1.AuditRecord) {
	f.outcomes = append(f.outcomes, r.GetOutcome())
}

func (f *interceptorFixture) Write(_ context.Context, org string, r *v1.AuditRecord) error {
	if f.logErr == nil {
		f.Enqueue(org, r)
	}
	return f.logErr
}

func (f *interceptorFixture) SetHeader(headers metadata.MD) error {
	f.headers = headers
	return nil
}

func (f *interceptorFixture) setLoss(loss *v1.Loss) {
	f.session.UnreportedLoss = loss
	txn := f.store.Begin("acme")
	txn.PutSession(f.session)
	require.NoError(f.t, txn.Commit(f.t.Context()))
}

// call makes a unary call with a new key.
func (f *interceptorFixture) call(key *v1.Key, method string, req proto.Message, handler func(context.Context) any) error {
	secret := apikey.New()
	key.Organisation, f.outcomes, f.headers = "acme", nil, nil
	require.NoError(f.t, f.store.Keys.Add(f.t.Context(), auth.NewKeyRecord(secret, key)))
	ctx := metadata.NewIncomingContext(grpc.NewContextWithServerTransportStream(f.t.Context(), f), metadata.Pairs("authorization", "Bearer "+secret))
	_, err := f.unary(ctx, req, &grpc.UnaryServerInfo{FullMethod: method}, func(ctx context.Context, _ any) (any, error) { return handler(ctx), nil })
	return err
}

func TestACallThatFailsACheckIsAuditedAndNeverReachesItsHandler(t *testing.T) {
	const refused, failed = v1.AuditOutcome_AUDIT_OUTCOME_REFUSED, v1.AuditOutcome_AUDIT_OUTCOME_FAILED
	f := newInterceptorFixture(t)
	check := func(key *v1.Key, method string, req proto.Message, code codes.Code, outcome v1.AuditOutcome) {
		t.Helper()
		err := f.call(key, method, req, func(context.Context) any {
			t.Error("the handler ran")
			return nil
		})
		assert.Equal(t, code, status.Code(err), err)
		assert.Equal(t, []v1.AuditOutcome{outcome}, f.outcomes)
	}
	setUser, user := v1.TeamService_SetUser_FullMethodName, &v1.SetUserRequest{Name: "ann"}
	check(&v1.Key{Role: v1.Role_ROLE_VIEWER}, setUser, user, codes.PermissionDenied, refused)
	check(&v1.Key{Role: v1.Role_ROLE_ADMIN}, setUser, &v1.SetUserRequest{}, codes.InvalidArgument, failed)
	check(&v1.Key{Role: v1.Role_ROLE_VIEWER, Project: "other"}, v1.SessionService_GetSession_FullMethodName, &v1.GetSessionRequest{Session: "box"}, codes.NotFound, refused)
	f.logErr = errors.New("the audit log is full")
	check(&v1.Key{Role: v1.Role_ROLE_ADMIN}, setUser, user, codes.Unknown, failed)
}

func TestASessionCallShowsALossFromBeforeOrDuringIt(t *testing.T) {
	f, loss := newInterceptorFixture(t), &v1.Loss{Message: "the sandbox crashed"}
	showsLoss := func(response any, lossAfterwards *v1.Loss) bool {
		require.NoError(t, f.call(&v1.Key{Role: v1.Role_ROLE_ADMIN}, v1.SessionService_RestoreSession_FullMethodName, &v1.RestoreSessionRequest{Session: "box"}, func(ctx context.Context) any {
			assert.Equal(t, f.session.GetId(), requestedSession(ctx).GetId())
			f.setLoss(lossAfterwards)
			return response
		}))
		return len(f.headers.Get("coppice-loss-bin")) > 0
	}
	// One kind of response has the session, and for the other it must be read again.
	for _, response := range []any{&v1.RestoreSessionResponse{Session: f.session.Session}, &v1.CreateSnapshotResponse{}} {
		assert.False(t, showsLoss(response, nil))
		assert.True(t, showsLoss(response, loss), "the loss happened during the call")
		assert.True(t, showsLoss(response, nil), "the loss happened before the call")
	}
}

func TestAChangedPolicyHoldsForTheNextCall(t *testing.T) {
	const denial = "package test\n\nlifecycle_decision := {\"verdict\": \"deny\"}"
	f := newInterceptorFixture(t)
	f.admission.IsRepeat = func(context.Context, string, proto.Message) bool { return false }
	after := func(change func(*database.Txn)) codes.Code {
		txn := f.store.Begin("acme")
		txn.PutSession(f.session)
		change(txn.Database())
		require.NoError(t, txn.Commit(t.Context()))
		return status.Code(f.call(&v1.Key{Role: v1.Role_ROLE_ADMIN}, v1.SessionService_PauseSession_FullMethodName,
			&v1.PauseSessionRequest{Session: "box"}, func(context.Context) any { return nil }))
	}
	// The first two are read with the session, and the last is not.
	for _, name := range []string{"", "@package-registries", "own"} {
		f.session.Egress = &v1.Egress{Policy: name}
		assert.Equal(t, codes.PermissionDenied, after(func(txn *database.Txn) { policystore.PutCeiling(txn, &v1.Policy{Source: denial}) }), name)
		assert.Equal(t, codes.OK, after(func(txn *database.Txn) { policystore.PutCeiling(txn, nil) }), name)
	}
	assert.Equal(t, codes.PermissionDenied, after(func(txn *database.Txn) { policystore.Put(txn, &v1.Policy{Name: "own", Source: denial}) }))
}
