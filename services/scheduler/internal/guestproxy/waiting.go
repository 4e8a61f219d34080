package guestproxy

import (
	"context"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/internal/rpc"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	// firstWaitNotice is a delay, so that brief pauses are not reported.
	firstWaitNotice    = time.Second
	waitNoticeInterval = 10 * time.Second
)

// sendWaitNotices calls onWait periodically while the session is paused or suspended, until
// stop returns. The caller must send nothing on its stream until then.
func (g *guest) sendWaitNotices(ctx context.Context) (stop func()) {
	if g.onWait == nil || !g.passive {
		return func() {}
	}
	ctx, cancel := context.WithCancel(ctx)
	start, done := time.Now(), make(chan struct{})
	go func() {
		defer close(done)
		for delay := firstWaitNotice; rpc.Sleep(ctx, delay) == nil; {
			session, err := g.Store.Session(ctx, g.caller.GetOrganisation(), g.idOrName)
			if err != nil || session.GetState() != coppicev1.SessionState_SESSION_STATE_PAUSED && session.GetState() != coppicev1.SessionState_SESSION_STATE_SUSPENDED {
				continue
			}
			delay = waitNoticeInterval
			// If the stream has broken, ctx ends too.
			_ = g.onWait(&coppicev1.SessionWait{
				SessionId: session.GetId(), State: session.GetState(), StateReason: session.GetStateReason(), Duration: durationpb.New(time.Since(start)),
			})
		}
	}()
	return func() {
		cancel()
		<-done
	}
}
