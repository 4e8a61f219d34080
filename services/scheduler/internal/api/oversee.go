package api

import (
	"bytes"
	"cmp"
	"context"
	"fmt"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/approval"
	"github.com/coppice/coppice/internal/enum"
	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/policy"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/approvals"
	"github.com/coppice/coppice/services/scheduler/internal/deed"
	"github.com/coppice/coppice/services/scheduler/internal/lifecycle"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// approvalHeader is where a call that is held names its approval.
const approvalHeader = "coppice-approval"

// overseen is false for the health check, and for what the platform does by itself.
func overseen(ctx context.Context) bool {
	return caller(ctx) != nil && caller(ctx).GetRole() != coppicev1.Role_ROLE_PLATFORM
}

func (b *Backend) overseeUnary(ctx context.Context, req any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	if overseen(ctx) {
		ctx = lifecycle.WithDriver(withJudged(ctx), approvals.Driver(caller(ctx)))
		if err := b.oversee(ctx, req.(proto.Message)); err != nil {
			return nil, err
		}
	}
	return handler(ctx, req)
}

// overseeStream judges the first request, which is the only one that says what is to be done.
func (b *Backend) overseeStream(service any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	if !overseen(stream.Context()) {
		return handler(service, stream)
	}
	ctx, begun := lifecycle.WithDriver(withJudged(stream.Context()), approvals.Driver(caller(stream.Context()))), false
	return handler(service, checkedStream{stream, ctx, func(req any) error {
		if begun {
			return nil
		}
		begun = true
		return b.oversee(ctx, req.(proto.Message))
	}})
}

// oversee returns once the policies, and any person whom they ask, allow a request.
func (b *Backend) oversee(ctx context.Context, req proto.Message) error {
	action := deed.Action(req)
	_, typing := req.(*coppicev1.WriteInputRequest)
	if write, ok := req.(*coppicev1.WriteFileRequest); action == "" && !typing || ok && write.GetHeader() == nil {
		return nil
	}
	// All may have changed while a person was waited for, so the request is judged again.
	for answered := []byte(nil); ; {
		session, err := b.subjectOf(ctx, req)
		if status.Code(err) == codes.NotFound && action == policy.Lifecycle && b.Sessions.IsRepeat(ctx, organisation(ctx), req) {
			return nil
		}
		var ask *approval.Request
		if err == nil && !typing {
			ask, err = b.judge(ctx, session.Session, req, answered == nil)
		}
		switch {
		case err != nil:
			return err
		case ask != nil && !bytes.Equal(ask.GetDigest(), answered):
			if action == policy.Lifecycle && b.Sessions.IsRepeat(ctx, organisation(ctx), req) {
				return nil
			}
			if answered, err = ask.GetDigest(), b.hold(ctx, session.Session, req, ask); err != nil {
				return err
			}
		case action == policy.Lifecycle:
			return nil
		default:
			judged(ctx).Store(session)
			return b.Sessions.Drive(ctx, session)
		}
	}
}

// subjectOf reads the session that a request names, or sketches the one that it would make.
func (b *Backend) subjectOf(ctx context.Context, req proto.Message) (*store.Session, error) {
	sketch := &coppicev1.Session{Organisation: organisation(ctx)}
	switch req := req.(type) {
	case *coppicev1.CreateSessionRequest:
		err := own(caller(ctx), req)
		sketch.Name, sketch.Labels, sketch.Project, sketch.User, sketch.Egress = req.GetName(), req.GetLabels(), req.GetProject(), req.GetUser(), req.GetEgress()
		return &store.Session{Session: sketch}, err
	case *coppicev1.ImportTemplateRequest:
		sketch.Egress = req.GetSpec().GetEgress()
		return &store.Session{Session: sketch}, nil
	}
	holder, field := sessionField(req.ProtoReflect())
	return b.Store.Session(ctx, organisation(ctx), holder.Get(field).String())
}

// judge returns an error for a request that is denied, and a question for one that needs approval.
func (b *Backend) judge(ctx context.Context, session *coppicev1.Session, req proto.Message, first bool) (*approval.Request, error) {
	kept, err := b.Store.PoliciesOver(ctx, session)
	// Lifecycle calls go on, so that the session can be given another or be deleted.
	if name := session.GetEgress().GetPolicy(); err == nil && name != "" && kept.Own == nil && deed.Action(req) != policy.Lifecycle {
		return nil, refusal(ctx, req, policy.Deny(policy.ErrorRule, fmt.Sprintf("this session's policy, %s, has been deleted: give it another with `coppice update --policy`", name)))
	}
	if err != nil || kept.Own == nil && kept.Ceiling == nil {
		return nil, err
	}
	panel, err := policy.NewEvaluator(ctx, kept.Own.GetSource(), kept.Ceiling.GetSource())
	if err != nil {
		return nil, refusal(ctx, req, policy.Deny(policy.ErrorRule, status.Convert(err).Message()))
	}
	deeds, err := b.deedsOf(ctx, panel, req)
	if err != nil {
		return nil, err
	}
	// A repeat of the call is the same attempt, for as long as the guest would know it for one.
	ask := approval.NewRequest(fmt.Sprint(ids.Call.For(requestID(req)), "/", session.GetEpoch()))
	c, identity := caller(ctx), []string{string(proto.MessageName(req)), session.GetId()}
	for _, d := range deeds {
		d.Input["session"] = policy.SessionInput(session)
		d.Input["caller"] = map[string]any{"key_id": c.GetKeyId(), "key_name": c.GetKeyName(), "user": c.GetUser(), "role": enum.Name(c.GetRole()), "token": c.GetSessionId() != ""}
		decision := panel.Decide(ctx, d.Input)
		if d.Unplaced() && !policy.Denies(decision) {
			decision = policy.Deny("well-formed", "a policy judges paths, so one that leaves the home directory must be absolute")
		}
		switch identity = append(identity, d.Summary, d.Exact); {
		case policy.Denies(decision):
			return nil, refusal(ctx, req, decision)
		case policy.Asks(decision):
			ask.AddDecision(decision, d.Scope, d.Exact)
		case first:
			noteDecision(ctx, req, decision, "")
		}
	}
	if ask.GetDecision() == nil {
		return nil, nil
	}
	ask.SetSummary(deeds[0].Kind, deeds[0].Summary)
	for _, d := range deeds {
		d.Show(ask)
	}
	ask.SetDigest(append(identity, deed.Identity(req))...)
	return ask, nil
}

// deedsOf lists what a request would do, unless the policies have no rule for any of it.
func (b *Backend) deedsOf(ctx context.Context, panel policy.Evaluator, req proto.Message) (deeds []deed.Deed, _ error) {
	if panel.HasRuleFor(policy.Command) {
		switch req := req.(type) {
		case interface {
			GetSpec() *coppicev1.TemplateSpec
		}:
			deeds = deed.OfTemplate(req.GetSpec().GetDefaults())
		case *coppicev1.CreateSessionRequest:
			// Of a template that is not there, the create has more to say.
			template, err := b.Sessions.TemplateWithBuildEnv(ctx, organisation(ctx), req.GetTemplate())
			if err != nil && status.Code(err) != codes.NotFound {
				return nil, err
			} else if !req.GetBare() {
				deeds = deed.OfTemplate(template.GetDefaults())
			}
		}
	}
	if len(deeds) == 0 && !panel.HasRuleFor(deed.Action(req)) {
		return nil, nil
	}
	first, err := deed.Of(req)
	return append([]deed.Deed{first}, deeds...), err
}

func requestID(req proto.Message) string {
	if write, ok := req.(*coppicev1.WriteFileRequest); ok {
		req = write.GetHeader()
	}
	if repeatable, ok := req.(interface{ GetRequestId() string }); ok {
		return repeatable.GetRequestId()
	}
	return ""
}

func (b *Backend) hold(ctx context.Context, session *coppicev1.Session, req proto.Message, ask *approval.Request) error {
	decision, id, err := b.Approvals.Hold(ctx, approvals.Request{Ask: ask.Ask, Session: session, Caller: caller(ctx), Waiting: func(id string) {
		noteDecision(ctx, req, ask.GetDecision(), id)
		_ = grpc.SendHeader(ctx, metadata.Pairs(approvalHeader, id)) // A call has one header, for its first wait.
	}})
	if err != nil {
		return err
	}
	if noteDecision(ctx, req, decision, id); !policy.Allows(decision) {
		return unapproved(decision, id)
	}
	return b.checkLiveByID(ctx, caller(ctx).GetKeyId())
}

func refusal(ctx context.Context, req proto.Message, denial *coppicev1.Decision) error {
	noteDecision(ctx, req, denial, "")
	return explained(codes.PermissionDenied, "POLICY_DENIED", fmt.Sprintf("denied by policy (rule: %s): %s", policy.RuleName(denial), denial.GetReason()),
		map[string]string{"rule": denial.GetRule()})
}

func unapproved(denial *coppicev1.Decision, id string) error {
	switch about := map[string]string{"approval": id}; denial.GetRule() {
	case approval.DeniedRule:
		return explained(codes.PermissionDenied, "APPROVAL_DENIED", denial.GetReason(), about)
	case approval.ExpiredRule:
		return explained(codes.DeadlineExceeded, "APPROVAL_EXPIRED", denial.GetReason(), about)
	}
	return status.Error(codes.ResourceExhausted, denial.GetReason())
}

func explained(code codes.Code, reason, message string, about map[string]string) error {
	s, err := status.New(code, message).WithDetails(&errdetails.ErrorInfo{Reason: reason, Domain: "coppice", Metadata: about})
	return cmp.Or(err, s.Err())
}
