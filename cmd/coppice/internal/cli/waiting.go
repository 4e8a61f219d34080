package cli

import (
	"context"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/term"

	"github.com/coppice/coppice/client"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// watchAfter spares the commands that end quickly a second stream.
const watchAfter = time.Second

var (
	// announced holds the approvals that the user has been told of.
	announced sync.Map
	// wasHeld says that one of this program's own calls has waited for approval.
	wasHeld atomic.Bool
)

// announceWaits has the user told when a call made with the context waits for a sleeping
// session or through an outage. The same notice is repeated once a minute.
func announceWaits(ctx context.Context) context.Context {
	var mu sync.Mutex
	told := map[string]time.Time{}
	return client.OnWait(ctx, func(wait client.Wait) {
		mu.Lock()
		defer mu.Unlock()
		if text := wait.String(); time.Since(told[text]) >= time.Minute {
			told[text] = time.Now()
			interject(text)
		}
	})
}

// announceHolds has the user told when a call made with the context waits for approval.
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

// announceRequests does the same for what a session's processes send, until ctx ends.
func announceRequests(ctx context.Context, c *client.Client, session string) {
	select {
	case <-time.After(watchAfter):
	case <-ctx.Done():
		return
	}
	// The command's own stream reports outages.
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
	interject(fmt.Sprintf("waiting for approval to %s (rule: %s); an approver can run `coppice approvals approve %s` until %s",
		deedOf(a), a.GetDecision().GetRule(), a.GetId(), formatTime(a.GetExpireTime())))
}

// interject is warn for the middle of a call, when the terminal may show a spinner, or be
// a process's and in raw mode.
func interject(text string) {
	begin, end := "", "\n"
	if term.IsTerminal(int(os.Stderr.Fd())) {
		begin, end = clearLine, "\r\n"
	}
	fmt.Fprint(os.Stderr, begin+"coppice: "+escape(text, "")+end)
}

func deedOf(a *coppicev1.Approval) string {
	if a.GetRequest().GetKind() == coppicev1.HeldKind_HELD_KIND_REQUEST {
		return "send " + a.GetRequest().GetSummary()
	}
	return a.GetRequest().GetSummary()
}
