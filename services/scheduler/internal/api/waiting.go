package api

import (
	"context"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/internal/rpc"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	// firstWaitNotice keeps the steps that pass by themselves from being reported.
	firstWaitNotice = time.Second
	waitNoticeEvery = 10 * time.Second
)

type waitNoticeKey struct{}

// withWaitNotices has send called while a guest call made with the context waits for
// somebody to wake its session. The call sends nothing else in that time.
func withWaitNotices(ctx context.Context, send func(*coppicev1.SessionWait) error) context.Context {
	return context.WithValue(ctx, waitNoticeKey{}, send)
}

// reportWait sends notices for as long as the session sleeps, until stop has returned.
func (g *guest) reportWait(ctx context.Context) (stop func()) {
	send, wanted := ctx.Value(waitNoticeKey{}).(func(*coppicev1.SessionWait) error)
	if !wanted || !g.passive {
		return func() {}
	}
	ctx, cancel := context.WithCancel(ctx)
	id, began, done := g.session, time.Now(), make(chan struct{})
	go func() {
		defer close(done)
		for delay := firstWaitNotice; rpc.Sleep(ctx, delay) == nil; {
			session, err := g.Store.Session(ctx, organisation(ctx), id)
			if err != nil || session.GetState() != coppicev1.SessionState_SESSION_STATE_PAUSED && session.GetState() != coppicev1.SessionState_SESSION_STATE_SUSPENDED {
				continue
			}
			delay = waitNoticeEvery
			// A stream that has broken ends ctx.
			_ = send(&coppicev1.SessionWait{
				SessionId: session.GetId(), State: session.GetState(), StateReason: session.GetStateReason(), Duration: durationpb.New(time.Since(began)),
			})
		}
	}()
	return func() {
		cancel()
		<-done
	}
}
