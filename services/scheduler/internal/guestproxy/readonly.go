package guestproxy

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/apikey"
	"github.com/coppice/coppice/internal/enum"
	"github.com/coppice/coppice/internal/rpc"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// isReadOnly reports whether the caller may only read a session: it is a viewer, an approver
// or another user's developer. Its calls never wake the session, keep it awake or snapshot it.
func isReadOnly(caller *coppicev1.Caller, session *store.Session) bool {
	return !apikey.CanModifySession(caller, session.GetUser())
}

// readOnlySession returns the session if the caller may only read it, and otherwise nil.
func (p *Proxy) readOnlySession(ctx context.Context, call Call, idOrName string) (session *store.Session, err error) {
	// Most callers may change any user's session, so the session need not be read.
	c := call.Caller
	if apikey.CanModifySession(c, "") && (c.GetRole() != coppicev1.Role_ROLE_DEVELOPER || c.GetUser() == "") {
		return nil, nil
	}
	if session = call.Session; session == nil {
		session, err = p.Store.Session(ctx, c.GetOrganisation(), idOrName)
	}
	if err != nil || !isReadOnly(c, session) {
		return nil, err
	}
	return session, nil
}

// asleepError refuses a read-only caller's call that would have to wake the session.
type asleepError struct{ session *store.Session }

func (e asleepError) Error() string { return e.GRPCStatus().Message() }

func (e asleepError) GRPCStatus() *status.Status {
	return status.Newf(codes.FailedPrecondition, "session %s is %s, and a key that can only read it does not wake it: its files and snapshots can still be read",
		e.session.GetId(), enum.Name(e.session.GetState()))
}

// awaitRunningReadOnly is awaitRunning for a read-only caller.
func (g *guest) awaitRunningReadOnly(ctx context.Context, id string) (*store.Session, error) {
	session, err := g.Sessions.AwaitReadable(ctx, g.caller.GetOrganisation(), id, g.passive)
	if err == nil && !isRunning(session) {
		return nil, asleepError{session}
	}
	return session, err
}

// toSandbox adds the metadata by which the node routes a call to the session's sandbox.
func (g *guest) toSandbox(ctx context.Context, session *store.Session) context.Context {
	if isReadOnly(g.caller, session) {
		ctx = rpc.WithObserver(ctx)
	}
	return rpc.WithSandbox(ctx, session.GetId(), session.GetGeneration())
}
