package store

import "context"

type observerKey struct{}

// Observe returns a context in which each session that Session finds is shown to see. So
// the audit log learns which one a name meant, without a read of its own.
func Observe(ctx context.Context, see func(*Session)) context.Context {
	return context.WithValue(ctx, observerKey{}, func(session *Session) { see(observed(ctx, session)) })
}

func observed(ctx context.Context, session *Session) *Session {
	if see, ok := ctx.Value(observerKey{}).(func(*Session)); ok {
		see(session)
	}
	return session
}
