package api

import (
	"cmp"
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/coppice/coppice/internal/apikey"
	"github.com/coppice/coppice/internal/ids"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// ownerKept is how long it is remembered whose a session is, which never changes.
const ownerKept = time.Hour

// isConfined reports whether a caller sees less than its organisation.
func isConfined(c *coppicev1.Caller) bool { return c.GetProject() != "" || c.GetSessionId() != "" }

// visible reports whether a caller sees a session of its organisation.
func visible(c *coppicev1.Caller, session *coppicev1.Session) bool {
	return cmp.Or(c.GetProject(), session.GetProject()) == session.GetProject() && cmp.Or(c.GetSessionId(), session.GetId()) == session.GetId()
}

// sees is visible for an id. A key that is limited to a project sees no deleted session.
func (b *Backend) sees(ctx context.Context, sessionID string) (bool, error) {
	c := caller(ctx)
	if c.GetSessionId() != "" || !isConfined(c) {
		return cmp.Or(c.GetSessionId(), sessionID) == sessionID, nil
	}
	found, err := b.Store.Sessions(ctx, c.GetOrganisation(), []string{sessionID})
	return found[sessionID] != nil && visible(c, found[sessionID].Session), err
}

// isOthers reports whether work in a session would use another user's secrets.
func isOthers(c *coppicev1.Caller, user string) bool {
	return c.GetRole() == coppicev1.Role_ROLE_DEVELOPER && !apikey.CanModifySession(c, user)
}

// confine keeps a request to the sessions that its caller may reach.
func (b *Backend) confine(ctx context.Context, method string, req proto.Message) error {
	holder, field := sessionField(req.ProtoReflect())
	if field == nil || !holder.Has(field) {
		return nil
	}
	c, named, works := caller(ctx), holder.Get(field).String(), access[method]&viewers != viewers
	if c.GetRole() == coppicev1.Role_ROLE_PLATFORM {
		return b.enterOrganisationOf(ctx, named)
	}
	if !isConfined(c) && (!works || c.GetUser() == "") {
		return nil
	}
	id, err := b.reach(ctx, named, works)
	if status.Code(err) == codes.NotFound && id == "" && ids.Session.Is(named) && method == coppicev1.SessionService_DeleteSession_FullMethodName {
		return nil // It may be a repeat.
	}
	if err == nil {
		// The name could pass to another session meanwhile.
		holder.Set(field, protoreflect.ValueOfString(id))
	}
	return err
}

// reach returns a session's id, if there is one, and an error unless the caller may reach it.
func (b *Backend) reach(ctx context.Context, idOrName string, toWork bool) (string, error) {
	c := caller(ctx)
	session, err := b.Store.Session(ctx, c.GetOrganisation(), idOrName)
	switch {
	case err != nil:
		return "", err
	case !visible(c, session.Session):
		err = store.SessionNotFound(idOrName)
	case toWork && isOthers(c, session.GetUser()):
		err = status.Errorf(codes.PermissionDenied, "session %s belongs to the user %q, and this key to %q: it can only be read", session.GetId(), session.GetUser(), c.GetUser())
	}
	return session.GetId(), err
}

// sessionField finds where a request names its session.
func sessionField(message protoreflect.Message) (protoreflect.Message, protoreflect.FieldDescriptor) {
	fields := message.Descriptor().Fields()
	if inner := cmp.Or(fields.ByName("header"), fields.ByName("connection")); inner != nil && inner.Message() != nil {
		return sessionField(message.Get(inner).Message())
	}
	return message, cmp.Or(fields.ByName("session"), fields.ByName("session_id"))
}

// enterOrganisationOf gives the platform's key the organisation of the session with that id.
func (b *Backend) enterOrganisationOf(ctx context.Context, id string) (err error) {
	caller(ctx).Organisation, err = b.owners.get(id, func() (org string, err error) {
		if ids.Session.Is(id) {
			org, err = b.Store.OrganisationOf(ctx, id)
		}
		if err == nil && org == "" {
			err = store.SessionNotFound(id)
		}
		return org, err
	})
	return err
}

// own gives a new session the project and the user of its caller's key.
func own(c *coppicev1.Caller, req *coppicev1.CreateSessionRequest) error {
	req.Project, req.User = cmp.Or(req.GetProject(), c.GetProject()), cmp.Or(req.GetUser(), c.GetUser())
	if c.GetProject() != "" && req.GetProject() != c.GetProject() {
		return status.Errorf(codes.PermissionDenied, "this key is limited to the project %s", c.GetProject())
	}
	if isOthers(c, req.GetUser()) {
		return status.Errorf(codes.PermissionDenied, "this key makes sessions only for the user %q", c.GetUser())
	}
	return nil
}
