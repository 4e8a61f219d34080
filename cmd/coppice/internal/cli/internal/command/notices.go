package command

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// watchAfter delays the watch for approvals, so that short commands need no second stream.
const watchAfter = time.Second

var (
	// announced holds the ids of the approvals that the user has been told about.
	announced sync.Map
	// wasHeld is set once one of this program's own calls has waited for approval.
	wasHeld atomic.Bool
)

// announceWaits tells the user when a call waits for a sleeping session or through an outage.
// The same notice is repeated at most once a minute.
func announceWaits(ctx context.Context) context.Context {
	var mu sync.Mutex
	told := map[string]time.Time{}
	return client.OnWait(ctx, func(wait client.Wait) {
		mu.Lock()
		defer mu.Unlock()
		if text := wait.String(); time.Since(told[text]) >= time.Minute {
			told[text] = time.Now()
			output.Notify(text)
		}
	})
}

// announceHolds tells the user when a call waits for approval.
func announceHolds(ctx context.Context, c *client.Client) context.Context {
	return client.OnHeld(ctx, func(id string) {
		wasHeld.Store(true)
		go func() {
			if response, err := c.Approvals.GetApproval(ctx, &coppicev1.GetApprovalRequest{Id: id}); err == nil {
				announce(response.GetApproval())
			}
		}()
	})
}

// AnnounceHeldRequests tells the user when a session's network request waits for approval, until
// ctx ends.
func AnnounceHeldRequests(ctx context.Context, c *client.Client, session string) {
	select {
	case <-time.After(watchAfter):
	case <-ctx.Done():
		return
	}
	// Outages are not reported here, because the command's own stream reports them.
	for approval := range c.WatchApprovals(client.OnWait(ctx, func(client.Wait) {}), session) {
		if approval.GetState() == coppicev1.ApprovalState_APPROVAL_STATE_PENDING && approval.GetRequester() == nil {
			announce(approval)
		}
	}
}

func announce(a *coppicev1.Approval) {
	if _, before := announced.LoadOrStore(a.GetId(), true); before {
		return
	}
	output.Notify(fmt.Sprintf("waiting for approval to %s (rule: %s); an approver can run `coppice approvals approve %s` until %s",
		describeRequest(a), a.GetDecision().GetRule(), a.GetId(), output.Time(a.GetExpireTime())))
}

func describeRequest(a *coppicev1.Approval) string {
	if a.GetRequest().GetKind() == coppicev1.HeldKind_HELD_KIND_REQUEST {
		return "send " + a.GetRequest().GetSummary()
	}
	return a.GetRequest().GetSummary()
}

// WasHeld reports whether any of this program's own calls has had to wait for approval.
func WasHeld() bool { return wasHeld.Load() }

// announceLosses tells the user, once for each loss, when a call finds that its session has lost
// work.
func announceLosses(ctx context.Context) context.Context {
	var told sync.Map
	return client.OnLoss(ctx, func(loss *coppicev1.Loss) {
		if _, before := told.LoadOrStore(loss.GetMessage(), true); !before {
			output.Notify(loss.GetMessage())
		}
	})
}
