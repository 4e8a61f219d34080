package api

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

// A caller who can only read a session is a viewer, an approver, or a developer of another
// user. Their calls never wake the session, keep it awake, or add to its history.

// onlyReads reports whether the caller can only read a session.
func onlyReads(ctx context.Context, session *store.Session) bool {
	return caller(ctx) != nil && !apikey.CanModifySession(caller(ctx), session.GetUser())
}

// readOnlySession returns the session if the caller can only read it, and otherwise nil.
func (b *Backend) readOnlySession(ctx context.Context, idOrName string) (*store.Session, error) {
	// Most callers may work in any user's session, and so are spared the lookup.
	if c := caller(ctx); c == nil || apikey.CanModifySession(c, "") && (c.GetRole() != coppicev1.Role_ROLE_DEVELOPER || c.GetUser() == "") {
		return nil, nil
	}
	session, err := b.Store.Session(ctx, organisation(ctx), idOrName)
	if err != nil || !onlyReads(ctx, session) {
		return nil, err
	}
	return session, nil
}

// asleepError refuses a call that would have to wake a session for a caller who can only read it.
type asleepError struct{ session *store.Session }

func (e asleepError) Error() string { return e.GRPCStatus().Message() }

func (e asleepError) GRPCStatus() *status.Status {
	return status.Newf(codes.FailedPrecondition, "session %s is %s, and a key that can only read it does not wake it: its files and snapshots can still be read",
		e.session.GetId(), enum.Name(e.session.GetState()))
}

// running is awake for a caller who can only read the session.
func (g *guest) running(ctx context.Context, id string) (*store.Session, error) {
	session, err := g.Sessions.Settled(ctx, organisation(ctx), id, g.passive)
	if err == nil && session.GetState() != coppicev1.SessionState_SESSION_STATE_RUNNING {
		return nil, asleepError{session}
	}
	return session, err
}

// toSandbox addresses calls to a session's guest, in the caller's name.
func toSandbox(ctx context.Context, session *store.Session) context.Context {
	if onlyReads(ctx, session) {
		ctx = rpc.WithObserver(ctx)
	}
	return rpc.WithSandbox(ctx, session.GetId(), session.GetGeneration())
}
