// Package approvals holds the requests that policies ask about, until people answer.
//
// A request waits where it was made, in a scheduler or a gateway. Only its description
// and its answer are in the database, where a retry finds them by the request's digest.
package approvals

import (
	"context"
	"errors"
	"net/http"
	"sync"
	"time"

	"github.com/coppice/coppice/internal/approval"
	"github.com/coppice/coppice/internal/enum"
	"github.com/coppice/coppice/internal/policy"
	"github.com/coppice/coppice/internal/telemetry"
	"github.com/coppice/coppice/internal/upstream"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
	"github.com/coppice/coppice/services/scheduler/internal/trail"
)

const (
	defaultTimeout = time.Hour
	// retryWithin is how long an answer waits for a request that has been given up.
	retryWithin = 24 * time.Hour
	// repeatWithin is how long the attempt that has had an answer may be told again.
	repeatWithin = 10 * time.Minute

	maxPendingBySession = 16
	maxPending          = 256
)

const (
	pending  = coppicev1.ApprovalState_APPROVAL_STATE_PENDING
	approved = coppicev1.ApprovalState_APPROVAL_STATE_APPROVED
	denied   = coppicev1.ApprovalState_APPROVAL_STATE_DENIED
	expired  = coppicev1.ApprovalState_APPROVAL_STATE_EXPIRED
)

var entered = telemetry.NewCounter("approvals_total", "Approvals that have entered a state.", "state")

// A series that began at one would hide that first denial from rate().
func init() {
	for _, state := range []coppicev1.ApprovalState{pending, approved, denied, expired} {
		entered.WithLabelValues(enum.Name(state))
	}
}

// Desk keeps approvals. Any number may share a store.
type Desk struct {
	store *store.Store
	trail *trail.Recorder
	// notes keeps the webhooks' secrets.
	notes credentialsv1.GrantServiceClient
	web   *http.Transport
	// posting holds the organisations whose posts are being sent.
	posting sync.Map
}

// New returns a desk whose webhooks are reached through dialer.
func New(db *store.Store, records *trail.Recorder, notes credentialsv1.GrantServiceClient, dialer *upstream.Dialer) *Desk {
	return &Desk{store: db, trail: records, notes: notes, web: transport(dialer)}
}

// change is a step of one approval.
type change struct {
	*Desk
	org   string
	inbox *store.Inbox
	txn   *store.Txn
}

// attempt has do read and write approvals, again if another was first.
func (d *Desk) attempt(ctx context.Context, org string, do func(*change) error) error {
	for {
		inbox, err := d.store.Inbox(ctx, org)
		if err == nil {
			err = do(&change{d, org, inbox, d.store.Begin(org)})
		}
		if !errors.Is(err, store.ErrConflict) {
			return err
		}
	}
}

// enter writes an approval in a new state, and tells the webhook and the audit log.
func (c *change) enter(ctx context.Context, a *store.Approval, state coppicev1.ApprovalState, by *coppicev1.Caller) error {
	a.State = state
	c.txn.PutApproval(c.inbox, a)
	if err := c.queuePost(ctx, a); err != nil {
		return err
	}
	// Once it may have been written, it must be recorded too.
	if err := c.txn.Commit(context.WithoutCancel(ctx)); err != nil {
		return err
	}
	entered.WithLabelValues(enum.Name(state)).Inc()
	target := a.GetRequest().GetSummary()
	if a.GetRequest().GetKind() == coppicev1.HeldKind_HELD_KIND_COMMAND {
		target = "run a command" // The call's own record has as much of it as the log may keep.
	}
	c.trail.Add(c.org, &coppicev1.AuditRecord{
		Action: coppicev1.AuditAction_AUDIT_ACTION_APPROVAL, ApprovalId: a.GetId(), SessionId: a.GetSessionId(), Project: a.GetProject(),
		Caller: by, Target: target, Decision: decisionOf(a), Reason: a.GetReason(),
	})
	return nil
}

// decisionOf is where an approval stands, in words for the agent.
func decisionOf(a *store.Approval) *coppicev1.Decision {
	because := ""
	if a.GetReason() != "" {
		because = ": " + a.GetReason()
	}
	switch {
	case a.Pending():
		return a.GetDecision()
	case a.Approved() && a.GetForSession():
		return standing(a.GetId())
	case a.Approved():
		return &coppicev1.Decision{Verdict: coppicev1.Verdict_VERDICT_ALLOW, Rule: approval.ApprovedRule, Reason: "approval " + a.GetId() + " was given once"}
	case a.GetState() == denied:
		return policy.Deny(approval.DeniedRule, "a person has denied approval "+a.GetId()+because)
	}
	return policy.Deny(approval.ExpiredRule, "approval "+a.GetId()+" has expired"+because)
}

func standing(id string) *coppicev1.Decision {
	return &coppicev1.Decision{Verdict: coppicev1.Verdict_VERDICT_ALLOW, Rule: approval.ApprovedRule, Reason: "approval " + id + " was given for the session"}
}

// Driver is the key that is behind a caller: itself, or the one that made its session token.
func Driver(c *coppicev1.Caller) string {
	if c.GetSessionId() != "" {
		return c.GetParentKeyId()
	}
	return c.GetKeyId()
}

func party(c *coppicev1.Caller) *coppicev1.Party {
	if c == nil {
		return nil
	}
	return &coppicev1.Party{KeyId: c.GetKeyId(), KeyName: c.GetKeyName(), User: c.GetUser()}
}

func overdue(a *store.Approval) bool { return time.Now().After(store.TimeOrNever(a.GetExpireTime())) }
