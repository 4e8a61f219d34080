package api

import (
	"context"

	"github.com/coppice/coppice/internal/ids"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/auth"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// gRPC fixes the handlers' signatures, so the interceptor passes them two values in the
// context. Only handlers read these values; every other package takes them as parameters.
type (
	principalKey struct{}
	sessionKey   struct{}
)

func withPrincipal(ctx context.Context, p *auth.Principal) context.Context {
	return context.WithValue(ctx, principalKey{}, p)
}

// principal returns the authenticated caller. It panics if there is none, so that a handler
// can never run unauthenticated.
func principal(ctx context.Context) *auth.Principal {
	return ctx.Value(principalKey{}).(*auth.Principal)
}

func caller(ctx context.Context) *coppicev1.Caller { return principal(ctx).Caller }

// organisation returns the caller's organisation.
func organisation(ctx context.Context) string { return caller(ctx).GetOrganisation() }

func withSession(ctx context.Context, session *store.Session) context.Context {
	return context.WithValue(ctx, sessionKey{}, session)
}

// requestedSession returns the session that the request names, as the interceptor read it for
// its checks, or nil if there is no such session. It is passed on because reading it again
// would add a Redis round trip to every command. A stream has it after its first request.
func requestedSession(ctx context.Context) *store.Session {
	session, _ := ctx.Value(sessionKey{}).(*store.Session)
	return session
}

// requireSession is requestedSession for a call that fails without the session.
func requireSession(ctx context.Context, idOrName string) (*store.Session, error) {
	if session := requestedSession(ctx); session != nil {
		return session, nil
	}
	return nil, store.SessionNotFound(idOrName)
}

// requestedSessionID is for a list that can be filtered by session. It returns "" if there is no
// filter, and accepts the id of a deleted session, whose records outlast it.
func requestedSessionID(ctx context.Context, idOrName string) (string, error) {
	if idOrName == "" || ids.Session.Is(idOrName) {
		return idOrName, nil
	}
	session, err := requireSession(ctx, idOrName)
	if err != nil {
		return "", err
	}
	return session.GetId(), nil
}
