package auth

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/ids"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

func developer(user, project, sessionID string) *Principal {
	return &Principal{Caller: &v1.Caller{Organisation: org, Role: v1.Role_ROLE_DEVELOPER, User: user, Project: project, SessionId: sessionID}}
}

func newCheckerWithSession() (*Checker, *fakeStore, string) {
	c, db := newChecker()
	id := ids.Session.New()
	db.sessions = []*v1.Session{{Id: id, Name: "box", Project: "web", User: "ann"}}
	return c, db, id
}

func TestASessionOutsideTheScopeLooksAbsent(t *testing.T) {
	c, _, id := newCheckerWithSession()
	for _, p := range []*Principal{developer("", "other", ""), developer("", "", ids.Session.New())} {
		for method, req := range map[string]proto.Message{
			getSession:                                     &v1.GetSessionRequest{Session: id},
			v1.FileService_WriteFile_FullMethodName:        &v1.WriteFileRequest{Header: &v1.WriteFileHeader{Session: id}},
			v1.PortService_ReadConnection_FullMethodName:   &v1.ReadConnectionRequest{Connection: &v1.Connection{SessionId: id}},
			v1.SessionService_DeleteSession_FullMethodName: &v1.DeleteSessionRequest{Session: id},
		} {
			session, err := c.ScopeRequest(t.Context(), p, method, req)
			assert.EqualError(t, err, store.SessionNotFound(id).Error(), method)
			assert.Equal(t, id, session.GetId(), "the audit log needs the session")
		}
	}
}

func TestAnotherUsersSessionIsReadOnly(t *testing.T) {
	c, _, _ := newCheckerWithSession()
	bob := developer("bob", "", "")
	_, err := c.ScopeRequest(t.Context(), bob, getSession, &v1.GetSessionRequest{Session: "box"})
	assert.NoError(t, err)
	_, err = c.ScopeRequest(t.Context(), bob, runProcess, &v1.RunProcessRequest{Session: "box"})
	assert.Equal(t, codes.PermissionDenied, status.Code(err))
	_, err = c.WritableSession(t.Context(), bob.Caller, "box")
	assert.Equal(t, codes.PermissionDenied, status.Code(err))
}

func TestARestrictedCallersRequestGetsTheIDThatWasChecked(t *testing.T) {
	c, _, id := newCheckerWithSession()
	for p, want := range map[*Principal]string{developer("ann", "", ""): id, developer("", "web", ""): id, developer("", "", ""): "box"} {
		req := &v1.RunProcessRequest{Session: "box"}
		session, err := c.ScopeRequest(t.Context(), p, runProcess, req)
		require.NoError(t, err)
		assert.Equal(t, id, session.GetId())
		assert.Equal(t, want, req.GetSession())
	}
}

func TestAMissingSessionIsLeftToTheHandlerOnlyWhereThatIsSafe(t *testing.T) {
	c, db, _ := newCheckerWithSession()
	scope := func(p *Principal, idOrName string) error {
		session, err := c.ScopeRequest(t.Context(), p, v1.SessionService_DeleteSession_FullMethodName, &v1.DeleteSessionRequest{Session: idOrName})
		assert.Nil(t, session)
		return err
	}
	unrestricted, scoped := developer("", "", ""), developer("", "web", "")
	assert.NoError(t, scope(unrestricted, "absent"))
	assert.NoError(t, scope(scoped, ids.Session.New()), "it may be a retry")
	assert.Equal(t, codes.NotFound, status.Code(scope(scoped, "absent")), "another project could take the name")
	db.err = errOutage
	assert.ErrorIs(t, scope(scoped, ids.Session.New()), errOutage)
}

func TestThePlatformKeyGetsTheSessionsOrganisation(t *testing.T) {
	c, _, id := newCheckerWithSession()
	p := &Principal{Caller: &v1.Caller{Role: v1.Role_ROLE_PLATFORM}}
	_, err := c.ScopeRequest(t.Context(), p, getSession, &v1.GetSessionRequest{Session: "box"})
	assert.Equal(t, codes.NotFound, status.Code(err), "a name is unique only within an organisation")
	_, err = c.ScopeRequest(t.Context(), p, getSession, &v1.GetSessionRequest{Session: id})
	require.NoError(t, err)
	assert.Equal(t, org, p.GetOrganisation())
}

func TestScopeNewSession(t *testing.T) {
	ann, req := developer("ann", "web", "").Caller, &v1.CreateSessionRequest{}
	require.NoError(t, ScopeNewSession(ann, req))
	assert.Equal(t, []string{"ann", "web"}, []string{req.GetUser(), req.GetProject()})
	assert.ErrorContains(t, ScopeNewSession(ann, &v1.CreateSessionRequest{Project: "other"}), "limited to the project web")
	assert.ErrorContains(t, ScopeNewSession(ann, &v1.CreateSessionRequest{User: "bob"}), `only for the user "ann"`)
}
