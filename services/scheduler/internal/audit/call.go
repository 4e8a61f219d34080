// Package audit writes the scheduler's records to the audit log, which package
// auditlog stores.
//
// The API's interceptor follows each call with a Call, so handlers record nothing
// themselves. Events outside a call, such as an approval's expiry, go straight to the Recorder.
package audit

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/coppice/coppice/internal/auditqueue"
	"github.com/coppice/coppice/internal/ids"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/auth"
	"github.com/coppice/coppice/services/scheduler/internal/store"
	"github.com/coppice/coppice/services/scheduler/internal/store/approvalstore"
)

const (
	sampleInterval = time.Minute
	maxSamples     = 16384
	// finishTimeout bounds the reads and writes for a record after its call has ended.
	finishTimeout = 5 * time.Second
)

// Log is where records go. Recorder implements it.
type Log interface {
	Enqueue(organisation string, record *coppicev1.AuditRecord)
	Write(ctx context.Context, organisation string, record *coppicev1.AuditRecord) error
}

// Store is the part of approvalstore.Store that is read to find the session that a call was about.
type Store interface {
	Session(ctx context.Context, org, idOrName string) (*store.Session, error)
	Approval(ctx context.Context, org, id string) (*approvalstore.Approval, error)
}

// Auditor records calls of the public API.
type Auditor struct {
	log          Log
	store        Store
	commandLines bool
	// sampleTimes holds when each kind of sampled call was last recorded.
	sampleTimes *lru.Cache[string, time.Time]
}

// NewAuditor returns an Auditor. With commandLines, it also records commands' arguments.
func NewAuditor(log Log, db Store, commandLines bool) *Auditor {
	sampleTimes, _ := lru.New[string, time.Time](maxSamples) // It fails only for a size below one.
	return &Auditor{log: log, store: db, commandLines: commandLines, sampleTimes: sampleTimes}
}

// Call collects the audit record of one call. It is not safe for concurrent use.
type Call struct {
	auditor *Auditor
	caller  *coppicev1.Caller
	method  string
	rule    rule

	// These fields are copied from the request at the start, because handlers modify it.
	hasRequest        bool
	reason, requestID string
	sessionIDOrName   string
	target            target
	// omitErrorText is set if an error could quote more of a command than the log may hold.
	omitErrorText bool
	// targetOrganisation is the organisation that the request names, if any.
	targetOrganisation string

	// sessionID and project are empty until the session has been looked up.
	sessionID, project string
	decision           *coppicev1.Decision
	approvalID         string
	intentRecorded     bool
	batch              *batch
}

// Start begins the record of an incoming call.
func (a *Auditor) Start(ctx context.Context, caller *coppicev1.Caller, method string) *Call {
	return &Call{auditor: a, caller: caller, method: method, rule: ruleFor(method), reason: reasonInMetadata(ctx)}
}

func reasonInMetadata(ctx context.Context) string {
	return strings.Join(slices.Concat(metadata.ValueFromIncomingContext(ctx, "coppice-reason-bin"), metadata.ValueFromIncomingContext(ctx, "coppice-reason")), " ")
}

// Origin returns who made an incoming call and why, for a service that writes the record itself.
func Origin(ctx context.Context, caller *coppicev1.Caller, method string, req proto.Message) *coppicev1.AuditRecord {
	c := Call{caller: caller, method: method, reason: reasonInMetadata(ctx)}
	c.setOrigin(req)
	return c.origin()
}

func (c *Call) setOrigin(req proto.Message) {
	parent, _ := auth.SessionField(req)
	c.requestID, c.reason = stringField(parent, "request_id"), cmp.Or(stringField(req.ProtoReflect(), "reason"), c.reason)
}

func (c *Call) origin() *coppicev1.AuditRecord {
	r := &coppicev1.AuditRecord{Caller: proto.CloneOf(c.caller), ApiMethod: shortName(c.method), Reason: c.reason, RequestId: c.requestID}
	auditqueue.Bound(r)
	return r
}

// SetRequest copies what the record needs from the call's request, or from a stream's first.
func (c *Call) SetRequest(req proto.Message) {
	message := req.ProtoReflect()
	c.hasRequest = true
	c.setOrigin(req)
	if parent, field := auth.SessionField(req); field != nil {
		c.sessionIDOrName = parent.Get(field).String()
	}
	c.targetOrganisation = stringField(message, "organisation")
	if strings.HasPrefix(shortName(c.method), "OrganisationService/") {
		c.targetOrganisation = stringField(message, "name")
	}
	if start, ok := req.(interface{ GetCommand() *coppicev1.Command }); ok && len(start.GetCommand().GetArgs()) > 0 {
		first := start.GetCommand().GetArgs()[0]
		c.omitErrorText = !c.auditor.commandLines && programName(first) != first
	}
	if c.rule == answersApproval {
		c.approvalID = stringField(message, "id")
	}
	c.target.addRequest(message, 0, c.auditor.commandLines)
}

func stringField(message protoreflect.Message, name protoreflect.Name) string {
	if field := message.Descriptor().Fields().ByName(name); field != nil && field.Kind() == protoreflect.StringKind {
		return message.Get(field).String()
	}
	return ""
}

// SetSession gives the session that the request names. It ignores nil.
func (c *Call) SetSession(session *store.Session) {
	if session != nil {
		c.sessionID, c.project = session.GetId(), session.GetProject()
	}
}

// SetDecision gives the policy's decision, if there was one, and the approval that the call
// waited for, if any.
func (c *Call) SetDecision(decision *coppicev1.Decision, approvalID string) {
	c.decision, c.approvalID = decision, cmp.Or(approvalID, c.approvalID)
}

// RecordIntent records an administrative change before it is made. If it fails, the change
// must not be made. It does nothing for other calls.
func (c *Call) RecordIntent(ctx context.Context) error {
	if !c.rule.administrative || c.rule.refusalsOnly || c.rule.recordedByCredentials {
		return nil
	}
	err := c.auditor.log.Write(ctx, c.organisation(), c.record(coppicev1.AuditOutcome_AUDIT_OUTCOME_BEGUN, nil))
	c.intentRecorded = err == nil
	return err
}

// Finish records the call's outcome. It waits for the log only after an administrative change.
func (c *Call) Finish(ctx context.Context, response any, err error) {
	if c.batch != nil {
		c.finishBatch(ctx, response, err)
	} else {
		c.finish(ctx, response, err)
	}
}

func (c *Call) finish(ctx context.Context, response any, err error) {
	outcome := c.outcome(err)
	refused := outcome == coppicev1.AuditOutcome_AUDIT_OUTCOME_REFUSED
	if (c.rule.refusalsOnly && !refused) || (c.rule.recordedByCredentials && err == nil) {
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), finishTimeout)
	defer cancel()
	if err != nil {
		response = nil
	}
	c.lookUpSession(ctx, refused)
	r := c.record(outcome, response)
	if failure := status.Convert(err); err != nil {
		r.Error = failure.Code().String()
		if refused || !c.omitErrorText {
			r.Error += ": " + failure.Message()
		}
	}

	switch {
	case c.intentRecorded:
		if err == nil && auth.IsOperator(c.caller) && c.targetOrganisation != "" && c.targetOrganisation != c.organisation() {
			c.writeOrEnqueue(ctx, c.targetOrganisation, proto.CloneOf(r))
		}
		c.writeOrEnqueue(ctx, c.organisation(), r)
	case canFloodLog(err):
		c.sample(r, status.Code(err).String())
	case c.rule.sampled && !refused:
		c.sample(r, r.GetSessionId(), r.GetTarget(), outcome.String())
	default:
		c.auditor.log.Enqueue(c.organisation(), r)
	}
}

func (c *Call) outcome(err error) coppicev1.AuditOutcome {
	switch code := status.Code(err); {
	case err == nil:
		return coppicev1.AuditOutcome_AUDIT_OUTCOME_SUCCEEDED
	case code == codes.PermissionDenied, code == codes.Unauthenticated, code == codes.ResourceExhausted,
		code == codes.NotFound && c.sessionID != "" && !auth.CanSee(c.caller, c.sessionID, c.project),
		c.decision.GetVerdict() == coppicev1.Verdict_VERDICT_DENY:
		return coppicev1.AuditOutcome_AUDIT_OUTCOME_REFUSED
	default:
		return coppicev1.AuditOutcome_AUDIT_OUTCOME_FAILED
	}
}

// lookUpSession finds the session of a call that was refused before the session was read, or
// of the approval that a call answers. If the lookup fails, the record goes without it.
func (c *Call) lookUpSession(ctx context.Context, refused bool) {
	switch {
	case refused && c.sessionIDOrName != "" && c.sessionID == "":
		session, _ := c.auditor.store.Session(ctx, c.organisation(), c.sessionIDOrName)
		c.SetSession(session)
	case c.rule == answersApproval && c.intentRecorded:
		a, _ := c.auditor.store.Approval(ctx, c.organisation(), c.approvalID)
		if a != nil && auth.CanSee(c.caller, a.GetSessionId(), a.GetProject()) {
			c.sessionID, c.project = a.GetSessionId(), a.GetProject()
		}
	}
}

// record builds the record from what is known so far.
func (c *Call) record(outcome coppicev1.AuditOutcome, response any) *coppicev1.AuditRecord {
	r, about := c.origin(), slices.Clone(c.target)
	r.Action, r.Outcome, r.Administrative = c.rule.action, outcome, c.rule.administrative
	r.SessionId, r.Project, r.Decision, r.ApprovalId = c.sessionID, c.project, proto.CloneOf(c.decision), c.approvalID
	switch withSession, ok := response.(interface{ GetSession() *coppicev1.Session }); {
	case c.sessionID != "":
	case ok && withSession.GetSession() != nil:
		r.SessionId, r.Project = withSession.GetSession().GetId(), withSession.GetSession().GetProject()
	case ids.Session.Is(c.sessionIDOrName):
		r.SessionId = c.sessionIDOrName
	case c.sessionIDOrName != "":
		about.add("session", c.sessionIDOrName)
	}
	if message, ok := response.(proto.Message); ok {
		about.addResponseIDs(message.ProtoReflect(), r.GetSessionId())
	}
	// The approval's id has a field of its own.
	r.Target = strings.Join(slices.DeleteFunc(about, func(word string) bool {
		return c.approvalID != "" && strings.HasSuffix(word, "="+c.approvalID)
	}), " ")
	return r
}

// organisation returns whose log gets the record. The platform key has no organisation
// unless its request names a session.
func (c *Call) organisation() string {
	return cmp.Or(c.caller.GetOrganisation(), auth.OperatorOrganisation)
}

// canFloodLog reports whether err is a refusal that no rate limit bounds: the key is no
// longer valid, or is already over its limit.
func canFloodLog(err error) bool {
	return status.Code(err) == codes.Unauthenticated || slices.ContainsFunc(status.Convert(err).Details(), func(detail any) bool {
		_, rateLimited := detail.(*errdetails.RetryInfo)
		return rateLimited
	})
}

// sample records a call unless one with the same key, method and traits was recorded within
// sampleInterval.
func (c *Call) sample(r *coppicev1.AuditRecord, traits ...string) {
	kind := strings.Join(append(traits, r.GetCaller().GetKeyId(), c.method), " ")
	if last, ok := c.auditor.sampleTimes.Get(kind); ok && time.Since(last) < sampleInterval {
		return
	}
	c.auditor.sampleTimes.Add(kind, time.Now())
	c.auditor.log.Enqueue(c.organisation(), r)
}

// writeOrEnqueue records a change that has already been made, so it cannot report a failure.
func (c *Call) writeOrEnqueue(ctx context.Context, org string, r *coppicev1.AuditRecord) {
	if c.auditor.log.Write(ctx, org, r) != nil {
		c.auditor.log.Enqueue(org, r)
	}
}
