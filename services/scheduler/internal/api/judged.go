package api

import (
	"cmp"
	"context"
	"sync/atomic"

	"github.com/coppice/coppice/services/scheduler/internal/store"
)

type judgedKey struct{}

// withJudged makes room for the session that a call is judged on, so that its first try
// need not read it again. Should that be out of date, the node refuses the try.
func withJudged(ctx context.Context) context.Context {
	return context.WithValue(ctx, judgedKey{}, new(atomic.Pointer[store.Session]))
}

func judged(ctx context.Context) *atomic.Pointer[store.Session] {
	if kept, ok := ctx.Value(judgedKey{}).(*atomic.Pointer[store.Session]); ok {
		return kept
	}
	return new(atomic.Pointer[store.Session])
}

// beforeCommand is Manager.BeforeCommand, unless it is known to have nothing to do.
func (b *Backend) beforeCommand(ctx context.Context, session, requestID, command string, forced bool) error {
	if known := judged(ctx).Load(); known != nil && !known.GetUndo() && !forced {
		return nil
	}
	judged(ctx).Store(nil)
	return b.Sessions.BeforeCommand(ctx, organisation(ctx), session, requestID, command, forced)
}

// awake is Manager.Awake, unless the session is known to run or the caller can only read it.
func (g *guest) awake(ctx context.Context) (*store.Session, error) {
	known := cmp.Or(g.reached, judged(ctx).Swap(nil))
	if g.reached = nil; known != nil && g.Sessions.Runs(known) {
		return known, nil
	}
	defer g.reportWait(ctx)()
	if session, err := g.readOnlySession(ctx, g.session); err != nil {
		return nil, err
	} else if session != nil {
		return g.running(ctx, session.GetId())
	}
	return g.Sessions.Awake(ctx, organisation(ctx), g.session, !g.passive)
}
