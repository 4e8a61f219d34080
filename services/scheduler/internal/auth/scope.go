package auth

import (
	"cmp"
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/coppice/coppice/internal/apikey"
	"github.com/coppice/coppice/internal/ids"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// IsScoped reports whether a caller is limited to one project or one session.
func IsScoped(c *coppicev1.Caller) bool { return c.GetProject() != "" || c.GetSessionId() != "" }

// CanSee reports whether a session of the caller's organisation is within the caller's scope.
func CanSee(c *coppicev1.Caller, sessionID, project string) bool {
	return cmp.Or(c.GetProject(), project) == project && cmp.Or(c.GetSessionId(), sessionID) == sessionID
}

// isOtherUser reports whether the caller is a developer who may not change the sessions of
// user, because they would get the use of that user's secrets.
func isOtherUser(c *coppicev1.Caller, user string) bool {
	return c.GetRole() == coppicev1.Role_ROLE_DEVELOPER && !apikey.CanModifySession(c, user)
}

// ScopeRequest reads the session that a request names, and refuses the request if the caller
// may not access it. A refusal also returns the session, for the audit log.
//
// The session is nil if the request names none. It is also nil if it does not exist and the
// caller is not restricted: the handler then decides, since some calls accept a deleted session.
//
// For the platform key, ScopeRequest sets the caller's organisation to the session's.
func (c *Checker) ScopeRequest(ctx context.Context, p *Principal, method string, req proto.Message) (*store.Session, error) {
	parent, field := SessionField(req)
	if field == nil || !parent.Has(field) {
		return nil, nil
	}
	idOrName := parent.Get(field).String()
	if p.GetRole() == coppicev1.Role_ROLE_PLATFORM {
		var err error
		if p.Organisation, err = c.organisationOf(ctx, idOrName); err != nil {
			return nil, err
		}
	}
	writes := access[method]&viewers != viewers
	restricted := IsScoped(p.Caller) || writes && p.GetUser() != ""
	// A retry of a delete that has succeeded must succeed too.
	mayBeRetry := method == coppicev1.SessionService_DeleteSession_FullMethodName && ids.Session.Is(idOrName)

	read := c.store.Session
	if writes {
		read = c.store.SessionWithPolicies
	}
	session, err := read(ctx, p.GetOrganisation(), idOrName)
	switch {
	case status.Code(err) == codes.NotFound && (!restricted || mayBeRetry):
		return nil, nil
	case err != nil || !restricted:
		return session, err
	}
	if err := checkSession(p.Caller, session, idOrName, writes); err != nil {
		return session, err
	}
	// The handler gets the id, since the name could pass to another session before it runs.
	parent.Set(field, protoreflect.ValueOfString(session.GetId()))
	return session, nil
}

// WritableSession reads a session, and refuses it unless the caller may change it.
func (c *Checker) WritableSession(ctx context.Context, caller *coppicev1.Caller, idOrName string) (*store.Session, error) {
	session, err := c.store.Session(ctx, caller.GetOrganisation(), idOrName)
	if err == nil {
		err = checkSession(caller, session, idOrName, true)
	}
	if err != nil {
		return nil, err
	}
	return session, nil
}

// checkSession gives the same error for a session outside the caller's scope as for one that
// does not exist.
func checkSession(c *coppicev1.Caller, session *store.Session, idOrName string, writes bool) error {
	switch {
	case !CanSee(c, session.GetId(), session.GetProject()):
		return store.SessionNotFound(idOrName)
	case writes && isOtherUser(c, session.GetUser()):
		return status.Errorf(codes.PermissionDenied, "session %s belongs to the user %q, so it can only be read with a key of the user %q", session.GetId(), session.GetUser(), c.GetUser())
	}
	return nil
}

// SessionField returns the field in which a request names its session, and the message that
// has the field. The field is nil if the request has none.
func SessionField(req proto.Message) (protoreflect.Message, protoreflect.FieldDescriptor) {
	message := req.ProtoReflect()
	fields := message.Descriptor().Fields()
	if inner := cmp.Or(fields.ByName("header"), fields.ByName("connection")); inner != nil && inner.Message() != nil {
		return SessionField(message.Get(inner).Message().Interface())
	}
	return message, cmp.Or(fields.ByName("session"), fields.ByName("session_id"))
}

func (c *Checker) organisationOf(ctx context.Context, sessionID string) (string, error) {
	return c.sessionOrganisations.get(sessionID, func() (org string, err error) {
		if ids.Session.Is(sessionID) {
			org, err = c.store.OrganisationOf(ctx, sessionID)
		}
		if err == nil && org == "" {
			err = store.SessionNotFound(sessionID)
		}
		return org, err
	})
}

// ScopeNewSession defaults a new session's project and user to those of the caller's key, and
// refuses values that the key may not choose.
func ScopeNewSession(c *coppicev1.Caller, req *coppicev1.CreateSessionRequest) error {
	req.Project, req.User = cmp.Or(req.GetProject(), c.GetProject()), cmp.Or(req.GetUser(), c.GetUser())
	if c.GetProject() != "" && req.GetProject() != c.GetProject() {
		return status.Errorf(codes.PermissionDenied, "this key is limited to the project %s", c.GetProject())
	}
	if isOtherUser(c, req.GetUser()) {
		return status.Errorf(codes.PermissionDenied, "this key can create sessions only for the user %q", c.GetUser())
	}
	return nil
}
