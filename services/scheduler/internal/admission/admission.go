// Package admission checks a call against the session's policy and the organisation's ceiling
// before the call runs. If a policy asks for approval, the call waits here for the answer.
package admission

import (
	"bytes"
	"cmp"
	"context"
	"fmt"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/approval"
	"github.com/coppice/coppice/internal/enum"
	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/policy"
	"github.com/coppice/coppice/internal/reason"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/approvals"
	"github.com/coppice/coppice/services/scheduler/internal/auth"
	"github.com/coppice/coppice/services/scheduler/internal/store"
	"github.com/coppice/coppice/services/scheduler/internal/store/policystore"
)

// approvalHeader is the response header that names the approval for which a call is waiting.
const approvalHeader = "coppice-approval"

// Store is the part of store.Store that a Controller reads.
type Store interface {
	Session(ctx context.Context, org, idOrName string) (*store.Session, error)
}

// PolicyStore reads the policies that apply to a session.
type PolicyStore interface {
	ForSession(ctx context.Context, session *coppicev1.Session) (policystore.Policies, error)
}

// Controller admits or refuses calls. All of its fields are required.
type Controller struct {
	Store    Store
	Policies PolicyStore
	// AwaitApproval returns the answer to a request, and the approval's id.
	AwaitApproval func(context.Context, approvals.Request) (*coppicev1.Decision, string, error)
	// CheckKey refuses a key that is no longer valid.
	CheckKey func(ctx context.Context, keyID string) error
	// IsRepeat reports whether the same request has already been carried out.
	IsRepeat func(ctx context.Context, org string, req proto.Message) bool
	// RecordActor notes that a key works in a session, which bars it from approving for that session.
	RecordActor func(ctx context.Context, session *store.Session, keyID string) error
	// Template returns a template with its build-only variables.
	Template func(ctx context.Context, org, name string) (*coppicev1.Template, error)
}

// Result is what Admit found. Its decision and approval belong in the audit record, whether
// or not the call was admitted.
type Result struct {
	// Session is the session that the request names. For a command or a file call that waited
	// for approval, it was read again after the wait.
	Session *store.Session
	// Decision is nil if no policy has a rule for the call.
	Decision   *coppicev1.Decision
	ApprovalID string
	// Files has the decision for each file that is left in a WriteFiles request, if there are
	// policies. See evaluateBatch.
	Files []*coppicev1.Decision
}

// review is the admission of one request.
type review struct {
	*Controller
	caller *coppicev1.Caller
	req    proto.Message
	action string
	result Result
}

// Admit returns a nil error once the policies, and any approver whom they ask, allow a request.
// session is the one that the request names, or nil if it has not been read.
func (c *Controller) Admit(ctx context.Context, caller *coppicev1.Caller, req proto.Message, session *store.Session) (Result, error) {
	r := review{Controller: c, caller: caller, req: req, action: actionOf(req), result: Result{Session: session}}
	// Input to a process is not checked, but its sender counts as an actor in the session.
	_, isInput := req.(*coppicev1.WriteInputRequest)
	// Policies do not apply to what the platform does on its own behalf.
	if caller.GetRole() == coppicev1.Role_ROLE_PLATFORM || r.action == "" && !isInput {
		return r.result, nil
	}
	err := r.run(ctx, session)
	return r.result, err
}

func (r *review) run(ctx context.Context, session *store.Session) error {
	// The session and its policies may change during the wait for approval, so the request is
	// then evaluated again. It goes ahead if it needs no other approval than the one it has.
	var approvedDigest []byte
	for ; ; session = nil {
		var err error
		if session == nil {
			session, err = r.loadSession(ctx)
		}
		if status.Code(err) == codes.NotFound && r.isLifecycleRepeat(ctx) {
			return nil
		}
		var ask *approval.Request
		if err == nil && r.action != "" {
			ask, err = r.evaluate(ctx, session, approvedDigest == nil)
		}
		switch {
		case err != nil:
			return err
		case ask != nil && !bytes.Equal(ask.GetDigest(), approvedDigest):
			if r.isLifecycleRepeat(ctx) {
				return nil
			}
			if err := r.awaitApproval(ctx, session.Session, ask); err != nil {
				return err
			}
			approvedDigest = ask.GetDigest()
		case r.action == policy.Lifecycle:
			return nil
		default:
			r.result.Session = session
			return r.RecordActor(ctx, session, approvals.ActorKeyID(r.caller))
		}
	}
}

// isLifecycleRepeat reports whether the request will only be answered from its receipt.
func (r *review) isLifecycleRepeat(ctx context.Context) bool {
	return r.action == policy.Lifecycle && r.IsRepeat(ctx, r.caller.GetOrganisation(), r.req)
}

// loadSession reads the session that the request names. For a request that creates one, it
// returns the parts of the new session that policies see.
func (r *review) loadSession(ctx context.Context) (*store.Session, error) {
	planned := &coppicev1.Session{Organisation: r.caller.GetOrganisation()}
	switch req := r.req.(type) {
	case *coppicev1.CreateSessionRequest:
		err := auth.ScopeNewSession(r.caller, req)
		planned.Name, planned.Labels, planned.Egress = req.GetName(), req.GetLabels(), req.GetEgress()
		planned.Project, planned.User = req.GetProject(), req.GetUser()
		return &store.Session{Session: planned}, err
	case *coppicev1.ImportTemplateRequest:
		planned.Egress = req.GetSpec().GetEgress()
		return &store.Session{Session: planned}, nil
	case *coppicev1.CopyTemplateRequest:
		planned.Egress = req.GetSpec().GetEgress()
		return &store.Session{Session: planned}, nil
	}
	parent, field := auth.SessionField(r.req)
	return r.Store.Session(ctx, r.caller.GetOrganisation(), parent.Get(field).String())
}

// evaluate asks the policies. It returns an error if they deny the request, and an approval
// request if they ask for one. firstPass is false after an approval, whose decision then stands.
func (r *review) evaluate(ctx context.Context, read *store.Session, firstPass bool) (*approval.Request, error) {
	session := read.Session
	stored, err := r.policiesOf(ctx, read)
	if err != nil {
		return nil, err
	}
	// Lifecycle calls stay allowed, so that the session can be given another policy or be deleted.
	if name := session.GetEgress().GetPolicy(); name != "" && stored.Own == nil && r.action != policy.Lifecycle {
		return nil, r.deny(policy.Deny(policy.ErrorRule, fmt.Sprintf("this session's policy, %s, has been deleted: give it another with `coppice update --policy`", name)))
	}
	if stored.Own == nil && stored.Ceiling == nil {
		return nil, nil
	}
	policies, err := policy.NewEvaluator(ctx, stored.Own.GetSource(), stored.Ceiling.GetSource())
	if err != nil {
		return nil, r.deny(policy.Deny(policy.ErrorRule, status.Convert(err).Message()))
	}
	if batch, ok := r.req.(*coppicev1.WriteFilesRequest); ok {
		return nil, r.evaluateBatch(ctx, policies, session, batch)
	}
	inputs, err := r.policyInputs(ctx, policies)
	if err != nil {
		return nil, err
	}
	// Retries with one request id are one attempt within an epoch, since the guest runs them only once.
	ask := approval.NewRequest(fmt.Sprint(ids.Call.For(requestID(r.req)), "/", session.GetEpoch()))
	identity := []string{string(proto.MessageName(r.req)), session.GetId()}
	for _, input := range inputs {
		decision := r.decide(ctx, policies, session, input)
		identity = append(identity, input.Summary, input.ScopeKey)
		switch {
		case policy.Denies(decision):
			return nil, r.deny(decision)
		case policy.Asks(decision):
			ask.AddDecision(decision, input.Scope, input.ScopeKey)
		case firstPass:
			r.setDecision(decision, "")
		}
	}
	if ask.GetDecision() == nil {
		return nil, nil
	}
	ask.SetSummary(inputs[0].Kind, inputs[0].Summary)
	for _, input := range inputs {
		input.AddDetails(ask)
	}
	ask.SetDigest(append(identity, fingerprint(r.req))...)
	return ask, nil
}

func (r *review) policiesOf(ctx context.Context, session *store.Session) (policystore.Policies, error) {
	if session.Policies != nil {
		return *session.Policies, nil
	}
	return r.Policies.ForSession(ctx, session.Session)
}

func (r *review) decide(ctx context.Context, policies policy.Evaluator, session *coppicev1.Session, input PolicyInput) *coppicev1.Decision {
	input.Fields["session"], input.Fields["caller"] = policy.SessionInput(session), callerInput(r.caller)
	decision := policies.Decide(ctx, input.Fields)
	if input.escapesHome() && !policy.Denies(decision) {
		return policy.Deny("well-formed", "a policy checks file paths, so a path outside the home directory must be absolute")
	}
	return decision
}

func callerInput(c *coppicev1.Caller) map[string]any {
	return map[string]any{"key_id": c.GetKeyId(), "key_name": c.GetKeyName(), "user": c.GetUser(), "role": enum.Name(c.GetRole()), "token": c.GetSessionId() != ""}
}

// policyInputs returns an input for the request, and one for each template command that it
// would start. It returns none if the policies have no rule for any of them.
func (r *review) policyInputs(ctx context.Context, policies policy.Evaluator) ([]PolicyInput, error) {
	var commands []PolicyInput
	if policies.HasRuleFor(policy.Command) {
		switch req := r.req.(type) {
		case interface {
			GetSpec() *coppicev1.TemplateSpec
		}:
			commands = templateInputs(req.GetSpec().GetDefaults())
		case *coppicev1.CreateSessionRequest:
			// If the template does not exist, the handler gives a better error.
			template, err := r.Template(ctx, r.caller.GetOrganisation(), req.GetTemplate())
			if err != nil && status.Code(err) != codes.NotFound {
				return nil, err
			}
			if !req.GetBare() {
				commands = templateInputs(template.GetDefaults())
			}
		}
	}
	if len(commands) == 0 && !policies.HasRuleFor(r.action) {
		return nil, nil
	}
	input, err := requestInput(r.req)
	return append([]PolicyInput{input}, commands...), err
}

func requestID(req proto.Message) string {
	if write, ok := req.(*coppicev1.WriteFileRequest); ok {
		req = write.GetHeader()
	}
	if withID, ok := req.(interface{ GetRequestId() string }); ok {
		return withID.GetRequestId()
	}
	return ""
}

func (r *review) awaitApproval(ctx context.Context, session *coppicev1.Session, ask *approval.Request) error {
	decision, id, err := r.AwaitApproval(ctx, approvals.Request{Ask: ask.Ask, Session: session, Caller: r.caller, OnWait: func(id string) {
		r.setDecision(ask.GetDecision(), id)
		// This fails for a call's second wait, since gRPC sends headers only once.
		_ = grpc.SendHeader(ctx, metadata.Pairs(approvalHeader, id))
	}})
	if err != nil {
		return err
	}
	r.setDecision(decision, id)
	if !policy.Allows(decision) {
		return notApprovedError(decision, id)
	}
	// The key may have been revoked during the wait.
	return r.CheckKey(ctx, r.caller.GetKeyId())
}

func (r *review) setDecision(decision *coppicev1.Decision, approvalID string) {
	r.result.Decision, r.result.ApprovalID = decision, cmp.Or(approvalID, r.result.ApprovalID)
	countDecision(r.action, decision)
}

func (r *review) deny(denial *coppicev1.Decision) error {
	r.setDecision(denial, "")
	message := fmt.Sprintf("denied by policy (rule: %s): %s", policy.RuleName(denial), denial.GetReason())
	return reason.PolicyDenied.WithDetails(codes.PermissionDenied, message, map[string]string{"rule": denial.GetRule()})
}

func notApprovedError(denial *coppicev1.Decision, approvalID string) error {
	switch info := map[string]string{"approval": approvalID}; denial.GetRule() {
	case approval.DeniedRule:
		return reason.ApprovalDenied.WithDetails(codes.PermissionDenied, denial.GetReason(), info)
	case approval.ExpiredRule:
		return reason.ApprovalExpired.WithDetails(codes.DeadlineExceeded, denial.GetReason(), info)
	}
	return status.Error(codes.ResourceExhausted, denial.GetReason())
}
