package auth

import (
	"context"
	"errors"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/apikey"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

const (
	org        = "acme"
	getSession = v1.SessionService_GetSession_FullMethodName
	runProcess = v1.ProcessService_RunProcess_FullMethodName
)

var errOutage = errors.New("the database is down")

// fakeStore holds one organisation.
type fakeStore struct {
	mu           sync.Mutex
	keys         map[string]*recordv1.Key
	organisation *recordv1.Organisation
	sessions     []*v1.Session
	err          error
}

func newChecker() (*Checker, *fakeStore) {
	db := &fakeStore{keys: map[string]*recordv1.Key{}, organisation: &recordv1.Organisation{Organisation: &v1.Organisation{Name: org}}}
	return NewChecker(db, db), db
}

func (s *fakeStore) GetAll(_ context.Context, list ...string) (map[string]*recordv1.Key, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	found := map[string]*recordv1.Key{}
	for _, id := range list {
		found[id] = s.keys[id]
	}
	return found, s.err
}

func (s *fakeStore) SessionWithPolicies(ctx context.Context, org, idOrName string) (*store.Session, error) {
	return s.Session(ctx, org, idOrName)
}

func (s *fakeStore) Organisation(context.Context, string) (*recordv1.Organisation, error) {
	return s.organisation, s.err
}

func (s *fakeStore) OrganisationOf(ctx context.Context, id string) (string, error) {
	if _, err := s.Session(ctx, org, id); err != nil {
		return "", s.err
	}
	return org, nil
}

func (s *fakeStore) Session(_ context.Context, inOrg, idOrName string) (*store.Session, error) {
	if s.err != nil {
		return nil, s.err
	}
	for _, session := range s.sessions {
		if inOrg == org && (session.GetId() == idOrName || session.GetName() == idOrName) {
			return &store.Session{Session: session}, nil
		}
	}
	return nil, store.SessionNotFound(idOrName)
}

// addKey stores a key, and returns its secret.
func (s *fakeStore) addKey(key *v1.Key) string {
	secret := apikey.New()
	record := NewKeyRecord(secret, key)
	s.keys[key.GetId()] = record
	return secret
}

func (s *fakeStore) update(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
}

func authenticate(c *Checker, secret string, more ...string) (*Principal, error) {
	return c.Authenticate(metadata.NewIncomingContext(context.Background(), metadata.Pairs(append(more, "authorization", "Bearer "+secret)...)))
}

func authorize(t *testing.T, c *Checker, secret, method string) error {
	t.Helper()
	p, err := authenticate(c, secret)
	require.NoError(t, err)
	return c.Authorize(t.Context(), p, method)
}

func TestAuthenticateNeedsTheWholeSecret(t *testing.T) {
	c, db := newChecker()
	secret := db.addKey(&v1.Key{Name: "ci", Organisation: org, Role: v1.Role_ROLE_VIEWER, Project: "web"})
	p, err := authenticate(c, secret)
	require.NoError(t, err)
	want := &v1.Caller{Organisation: org, KeyId: apikey.ID(secret), KeyName: "ci", Role: v1.Role_ROLE_VIEWER, Project: "web"}
	assert.True(t, proto.Equal(want, p.Caller), p.Caller)

	_, err = c.Authenticate(t.Context())
	assert.Equal(t, codes.Unauthenticated, status.Code(err))
	_, err = authenticate(c, apikey.New())
	assert.ErrorIs(t, err, ErrUnknownKey)
	db.keys[apikey.ID(secret)].Digest[0]++
	_, err = authenticate(c, secret)
	assert.ErrorIs(t, err, ErrUnknownKey, "a matching id is not enough")
	db.err = errOutage
	_, err = authenticate(c, secret)
	assert.ErrorIs(t, err, errOutage)
}

func TestOnlyThePlatformKeyCanActForAnother(t *testing.T) {
	c, db := newChecker()
	admin := &v1.Key{Organisation: org, Role: v1.Role_ROLE_ADMIN}
	db.addKey(admin)
	platformKey, viewerKey := db.addKey(&v1.Key{Role: v1.Role_ROLE_PLATFORM}), db.addKey(&v1.Key{Organisation: org, Role: v1.Role_ROLE_VIEWER})

	p, err := authenticate(c, platformKey, apikey.OnBehalfOfHeader, admin.GetId())
	require.NoError(t, err)
	assert.Equal(t, admin.GetId(), p.GetKeyId())
	assert.Empty(t, p.Secret)
	assert.NoError(t, p.CheckMethod(runProcess))
	assert.Error(t, p.CheckMethod(v1.KeyService_CreateKey_FullMethodName), "it has only a session token's rights")

	_, err = authenticate(c, platformKey, apikey.OnBehalfOfHeader, "absent")
	assert.ErrorIs(t, err, ErrUnknownKey)
	p, err = authenticate(c, viewerKey, apikey.OnBehalfOfHeader, admin.GetId())
	require.NoError(t, err)
	assert.Equal(t, v1.Role_ROLE_VIEWER, p.GetRole())
}

func TestATokenIsValidOnlyWhileItsKeyAndOrganisationAre(t *testing.T) {
	for message, invalidate := range map[string]func(*fakeStore, *v1.Key){
		"was revoked": func(_ *fakeStore, key *v1.Key) { key.RevokeTime = timestamppb.Now() },
		"expired at":  func(_ *fakeStore, key *v1.Key) { key.ExpireTime = timestamppb.New(time.Now().Add(-time.Second)) },
		"not known":   func(db *fakeStore, _ *v1.Key) { db.organisation.Deleted = true },
	} {
		c, db := newChecker()
		key := &v1.Key{Organisation: org, Role: v1.Role_ROLE_DEVELOPER}
		db.addKey(key)
		secret, token := NewToken(key, time.Hour)
		db.keys[token.GetKey().GetId()] = token
		require.NoError(t, authorize(t, c, secret, getSession))

		invalidate(db, key)
		err := authorize(t, NewChecker(db, db), secret, getSession)
		assert.Equal(t, codes.Unauthenticated, status.Code(err), message)
		assert.ErrorContains(t, err, message)
	}
}

func TestATokenExpiresNoLaterThanItsKey(t *testing.T) {
	key := &v1.Key{ExpireTime: timestamppb.New(time.Now().Add(time.Hour))}
	_, long := NewToken(key, 2*time.Hour)
	assert.Equal(t, key.GetExpireTime().AsTime(), long.GetKey().GetExpireTime().AsTime())
	_, short := NewToken(key, time.Minute)
	assert.True(t, short.GetKey().GetExpireTime().AsTime().Before(key.GetExpireTime().AsTime()))
}

func TestALongCallSurvivesAnOutageButNotARevocation(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, db := newChecker()
		key := &v1.Key{Organisation: org, Role: v1.Role_ROLE_DEVELOPER}
		db.addKey(key)
		db.err = errOutage
		err := c.WhileKeyIsValid(t.Context(), key.GetId(), func(ctx context.Context) error {
			time.Sleep(time.Minute)
			require.NoError(t, ctx.Err())
			db.update(func() { db.err, key.RevokeTime = nil, timestamppb.Now() })
			time.Sleep(2 * time.Second)
			return ctx.Err()
		})
		assert.ErrorContains(t, err, "was revoked")
	})
}

func TestRateLimits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, db := newChecker()
		db.organisation.Organisation.Rates = &v1.Rates{CallsPerSecond: 2, CreatesPerMinute: 3}
		secret := db.addKey(&v1.Key{Organisation: org, Role: v1.Role_ROLE_DEVELOPER})
		for range 2 {
			require.NoError(t, authorize(t, c, secret, getSession))
		}
		refusal := status.Convert(authorize(t, c, secret, getSession))
		require.Equal(t, codes.ResourceExhausted, refusal.Code())
		assert.NoError(t, authorize(t, c, secret, v1.KeyService_RevokeKey_FullMethodName), "a key can always be revoked")
		time.Sleep(refusal.Details()[0].(*errdetails.RetryInfo).GetRetryDelay().AsDuration())
		assert.NoError(t, authorize(t, c, secret, getSession))

		assert.ErrorContains(t, c.LimitCreates(t.Context(), org, 4), "fewer at once")
		require.NoError(t, c.LimitCreates(t.Context(), org, 3))
		time.Sleep(2 * refreshInterval)
		assert.ErrorContains(t, c.LimitCreates(t.Context(), org, 1), "try again in", "reading the limit again must not reset it")
	})
}

func TestAMethodThatIsNotListedIsRefusedToEveryRole(t *testing.T) {
	for role := range v1.Role_name {
		p := &Principal{Caller: &v1.Caller{Organisation: OperatorOrganisation, Role: v1.Role(role)}}
		assert.Equal(t, codes.PermissionDenied, status.Code(p.CheckMethod("/coppice.v1.SessionService/NewMethod")), role)
	}
}

func TestCheckMethod(t *testing.T) {
	key := func(c *v1.Caller) *Principal { return &Principal{Caller: c} }
	admin, developer := &v1.Caller{Organisation: org, Role: v1.Role_ROLE_ADMIN}, &v1.Caller{Role: v1.Role_ROLE_DEVELOPER}
	loginCode := &Principal{Caller: admin, Record: &recordv1.Key{Code: true}}
	for _, c := range []struct {
		p               *Principal
		allowed, denied string
		reason          string
	}{
		{key(&v1.Caller{Role: v1.Role_ROLE_VIEWER}), getSession, runProcess, "its role is viewer"},
		{key(developer), runProcess, v1.ApprovalService_Approve_FullMethodName, "the role approver"},
		{key(admin), v1.KeyService_CreateKey_FullMethodName, v1.NodeService_DrainNode_FullMethodName, "operator's organisation"},
		{key(admin), v1.KeyService_CreateLogin_FullMethodName, v1.KeyService_RedeemLogin_FullMethodName, "only login codes"},
		{loginCode, v1.KeyService_RedeemLogin_FullMethodName, getSession, "RedeemLogin only"},
		{key(&v1.Caller{Role: v1.Role_ROLE_PLATFORM}), getSession, runProcess, "its role is platform"},
		{key(&v1.Caller{Role: v1.Role_ROLE_DEVELOPER, SessionId: "s"}), runProcess, v1.SessionService_ForkSession_FullMethodName, "one session"},
		{key(&v1.Caller{Role: v1.Role_ROLE_DEVELOPER, Project: "web"}), runProcess, v1.TemplateService_TagTemplate_FullMethodName, "project web"},
	} {
		assert.NoError(t, c.p.CheckMethod(c.allowed))
		assert.ErrorContains(t, c.p.CheckMethod(c.denied), c.reason)
	}
}
