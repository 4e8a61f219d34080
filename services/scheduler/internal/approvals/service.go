// Package approvals keeps track of the requests that need a person's approval.
//
// A request itself waits in memory, in a scheduler or a gateway. The database holds only its
// description and its answer, which a retry finds by the request's digest.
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
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/audit"
	"github.com/coppice/coppice/services/scheduler/internal/store"
	"github.com/coppice/coppice/services/scheduler/internal/store/approvalstore"
)

const (
	defaultTimeout = time.Hour
	// unusedAnswerTTL is how long an answer is kept for a retry, if the caller has stopped waiting.
	unusedAnswerTTL = 24 * time.Hour
	// usedAnswerTTL is how long the attempt that used an answer can get the same answer again.
	usedAnswerTTL = 10 * time.Minute

	maxPendingPerSession = 16
	maxPending           = 256
)

const (
	pending  = coppicev1.ApprovalState_APPROVAL_STATE_PENDING
	approved = coppicev1.ApprovalState_APPROVAL_STATE_APPROVED
	denied   = coppicev1.ApprovalState_APPROVAL_STATE_DENIED
	expired  = coppicev1.ApprovalState_APPROVAL_STATE_EXPIRED
)

var stateChanges = telemetry.NewCounter("approvals_total", "Approvals that have entered a state.", "state")

// Every series starts at zero, or rate() would miss its first increment.
func init() {
	for _, state := range []coppicev1.ApprovalState{pending, approved, denied, expired} {
		stateChanges.WithLabelValues(enum.Name(state))
	}
}

// Service manages approvals. Any number may share a store.
type Service struct {
	store approvalstore.Store
	audit *audit.Recorder
	// notes stores the webhooks' signing secrets.
	notes     gatewayv1.NoteServiceServer
	transport *http.Transport
	// delivering holds the organisations whose webhook messages are being sent.
	delivering sync.Map
	// secretRenewals holds when each organisation's webhook secret was last renewed.
	secretRenewals sync.Map
}

// New returns a Service that connects to webhooks through dialer.
func New(db *store.Store, auditLog *audit.Recorder, notes gatewayv1.NoteServiceServer, dialer *upstream.Dialer) *Service {
	return &Service{store: approvalstore.Store{Store: db}, audit: auditLog, notes: notes, transport: newTransport(dialer)}
}

// change is one transaction on an organisation's approvals.
type change struct {
	*Service
	org   string
	inbox *approvalstore.Inbox
	txn   approvalstore.Txn
}

// transact runs do in a new change, and repeats it after a conflict.
func (s *Service) transact(ctx context.Context, org string, do func(*change) error) error {
	for {
		inbox, err := s.store.Inbox(ctx, org)
		if err == nil {
			err = do(&change{s, org, inbox, s.store.Begin(org)})
		}
		if !errors.Is(err, store.ErrConflict) {
			return err
		}
	}
}

// commitState writes an approval in a new state, and notifies the webhook and the audit log.
func (c *change) commitState(ctx context.Context, a *approvalstore.Approval, state coppicev1.ApprovalState, by *coppicev1.Caller) error {
	a.State = state
	c.txn.PutApproval(c.inbox, a)
	if err := c.queuePost(ctx, a); err != nil {
		return err
	}
	// If the commit were cancelled, it might still take effect and then miss its audit record.
	if err := c.txn.Commit(context.WithoutCancel(ctx)); err != nil {
		return err
	}
	stateChanges.WithLabelValues(enum.Name(state)).Inc()
	target := a.GetRequest().GetSummary()
	if a.GetRequest().GetKind() == coppicev1.HeldKind_HELD_KIND_COMMAND {
		target = "run a command" // The summary has the arguments, which may hold secrets.
	}
	c.audit.Enqueue(c.org, &coppicev1.AuditRecord{
		Action: coppicev1.AuditAction_AUDIT_ACTION_APPROVAL, ApprovalId: a.GetId(), SessionId: a.GetSessionId(), Project: a.GetProject(),
		Caller: by, Target: target, Decision: decisionOf(a), Reason: a.GetReason(),
	})
	return nil
}

// decisionOf turns an approval's state into the decision that the requester sees.
func decisionOf(a *approvalstore.Approval) *coppicev1.Decision {
	because := ""
	if a.GetReason() != "" {
		because = ": " + a.GetReason()
	}
	switch {
	case a.Pending():
		return a.GetDecision()
	case a.Approved() && a.GetForSession():
		return sessionWideDecision(a.GetId())
	case a.Approved():
		return &coppicev1.Decision{Verdict: coppicev1.Verdict_VERDICT_ALLOW, Rule: approval.ApprovedRule, Reason: "approval " + a.GetId() + " was given once"}
	case a.GetState() == denied:
		return policy.Deny(approval.DeniedRule, "a person has denied approval "+a.GetId()+because)
	}
	return policy.Deny(approval.ExpiredRule, "approval "+a.GetId()+" has expired"+because)
}

func sessionWideDecision(id string) *coppicev1.Decision {
	return &coppicev1.Decision{Verdict: coppicev1.Verdict_VERDICT_ALLOW, Rule: approval.ApprovedRule, Reason: "approval " + id + " was given for the session"}
}

// ActorKeyID returns the key that is responsible for a caller's actions: its own, or the key that
// created its session token. An actor in a session may not approve that session's requests.
func ActorKeyID(c *coppicev1.Caller) string {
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

func isOverdue(a *approvalstore.Approval) bool {
	return time.Now().After(store.TimeOrNever(a.GetExpireTime()))
}
