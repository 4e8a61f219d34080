package api

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/coppice/coppice/internal/auditqueue"
	"github.com/coppice/coppice/internal/ids"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
	"github.com/coppice/coppice/services/scheduler/internal/trail"
)

const (
	sampleEvery = time.Minute
	// afterwards bounds what is done for a record once its call has ended.
	afterwards = 5 * time.Second
)

// auditedCall gathers the record of one call.
type auditedCall struct {
	*Backend
	treatment
	method string
	draft  *trail.Draft

	// What the request said is noted as it comes, since handlers change it.
	heard                      bool
	reason, requestID, session string
	target                     target
	// oddCommand says that an error may quote more of a command than the target does.
	oddCommand bool
	// elsewhere is the organisation that the operator acts on.
	elsewhere string

	// found is the session, if the call has looked it up.
	found atomic.Pointer[coppicev1.Session]
	begun bool
}

type auditedCallKey struct{}

func (b *Backend) audit(ctx context.Context, method string) (context.Context, *auditedCall) {
	c := &auditedCall{Backend: b, treatment: treatmentOf(method), method: method}
	c.reason = strings.Join(slices.Concat(metadata.ValueFromIncomingContext(ctx, "coppice-reason-bin"), metadata.ValueFromIncomingContext(ctx, "coppice-reason")), " ")
	ctx, c.draft = trail.Begin(context.WithValue(ctx, auditedCallKey{}, c))
	return store.Observe(ctx, func(session *store.Session) {
		if c.found.Load() == nil && c.session != "" && (c.session == session.GetId() || c.session == session.GetName()) {
			c.found.Store(&coppicev1.Session{Id: session.GetId(), Project: session.GetProject()})
		}
	}), c
}

// hear notes a call's first request.
func (c *auditedCall) hear(req any) {
	message := req.(proto.Message).ProtoReflect()
	holder, field := sessionField(message)
	if c.heard = true; field != nil {
		c.session = holder.Get(field).String()
	}
	c.requestID, c.reason = textField(holder, "request_id"), cmp.Or(textField(message, "reason"), c.reason)
	if c.elsewhere = textField(message, "organisation"); strings.HasPrefix(shortName(c.method), "OrganisationService/") {
		c.elsewhere = textField(message, "name")
	}
	if start, ok := req.(commandRequest); ok && len(start.GetCommand().GetArgs()) > 0 {
		first := start.GetCommand().GetArgs()[0]
		c.oddCommand = !c.AuditCommandLines && program(first) != first
	}
	if c.action == coppicev1.AuditAction_AUDIT_ACTION_APPROVAL {
		c.draft.Note(&coppicev1.AuditRecord{ApprovalId: textField(message, "id")})
	}
	c.target.describe(message, 0, c.AuditCommandLines)
}

func textField(message protoreflect.Message, name protoreflect.Name) string {
	if field := message.Descriptor().Fields().ByName(name); field != nil && field.Kind() == protoreflect.StringKind {
		return message.Get(field).String()
	}
	return ""
}

// origin is who has made the call in progress, and why.
func origin(ctx context.Context) *coppicev1.AuditRecord {
	c := ctx.Value(auditedCallKey{}).(*auditedCall)
	r := &coppicev1.AuditRecord{Caller: proto.CloneOf(caller(ctx)), ApiMethod: shortName(c.method), Reason: c.reason, RequestId: c.requestID}
	auditqueue.Bound(r)
	return r
}

// record is the call's, as far as it has got.
func (c *auditedCall) record(ctx context.Context, outcome coppicev1.AuditOutcome, response any) *coppicev1.AuditRecord {
	r, about := origin(ctx), slices.Clone(c.target)
	r.Action, r.Outcome, r.Administrative = c.action, outcome, c.administrative
	session := c.found.Load()
	if made, ok := response.(interface{ GetSession() *coppicev1.Session }); ok && session == nil {
		session = made.GetSession()
	}
	switch {
	case session != nil:
		r.SessionId, r.Project = session.GetId(), session.GetProject()
	case ids.Session.Is(c.session):
		r.SessionId = c.session
	case c.session != "":
		about.add("session", c.session)
	}
	if message, ok := response.(proto.Message); ok {
		about.describeMade(message.ProtoReflect(), r.GetSessionId())
	}
	proto.Merge(r, c.draft.Record())
	// An approval's id has a field of its own.
	r.Target = strings.Join(slices.DeleteFunc(about, func(word string) bool {
		return strings.HasSuffix(word, "="+r.GetApprovalId()) && r.GetApprovalId() != ""
	}), " ")
	return r
}

// logOf is where a call is recorded. The platform's key may not have entered an organisation.
func logOf(ctx context.Context) string { return cmp.Or(organisation(ctx), FirstOrganisation) }

// begin records an administrative change before it is made, which fails if that does.
func (c *auditedCall) begin(ctx context.Context) error {
	if !c.administrative || c.quiet || c.selfRecorded {
		return nil
	}
	err := c.Trail.Keep(ctx, logOf(ctx), c.record(ctx, coppicev1.AuditOutcome_AUDIT_OUTCOME_BEGUN, nil))
	c.begun = err == nil
	return err
}

func (c *auditedCall) outcome(ctx context.Context, err error) coppicev1.AuditOutcome {
	switch code, session := status.Code(err), c.found.Load(); {
	case err == nil:
		return coppicev1.AuditOutcome_AUDIT_OUTCOME_SUCCEEDED
	case code == codes.PermissionDenied, code == codes.Unauthenticated, code == codes.ResourceExhausted,
		code == codes.NotFound && session != nil && !visible(caller(ctx), session),
		c.draft.Record().GetDecision().GetVerdict() == coppicev1.Verdict_VERDICT_DENY:
		return coppicev1.AuditOutcome_AUDIT_OUTCOME_REFUSED
	default:
		return coppicev1.AuditOutcome_AUDIT_OUTCOME_FAILED
	}
}

// end records how a call went. Only an administrative change waits for the log.
func (c *auditedCall) end(ctx context.Context, response any, err error) {
	outcome := c.outcome(ctx, err)
	refused := outcome == coppicev1.AuditOutcome_AUDIT_OUTCOME_REFUSED
	if (c.quiet && !refused) || (c.selfRecorded && err == nil) {
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), afterwards)
	defer cancel()
	if err != nil {
		response = nil
	}
	if refused && c.session != "" && c.found.Load() == nil {
		_, _ = c.Store.Session(ctx, logOf(ctx), c.session) // It is observed.
	}
	r := c.record(ctx, outcome, response)
	if failure := status.Convert(err); err != nil {
		if r.Error = failure.Code().String(); refused || !c.oddCommand {
			r.Error += ": " + failure.Message()
		}
	}

	switch {
	case c.begun:
		if err == nil && isOperator(caller(ctx)) && c.elsewhere != "" && c.elsewhere != logOf(ctx) {
			c.keep(ctx, c.elsewhere, proto.CloneOf(r))
		}
		c.keep(ctx, logOf(ctx), r)
	case isUnbounded(err):
		c.sample(ctx, r, status.Code(err).String())
	case c.sampled && !refused:
		c.sample(ctx, r, r.GetSessionId(), r.GetTarget(), outcome.String())
	default:
		c.Trail.Add(logOf(ctx), r)
	}
}

// isUnbounded is for a key that has ended or is told to try again, whose calls no rate limits.
func isUnbounded(err error) bool {
	return status.Code(err) == codes.Unauthenticated || slices.ContainsFunc(status.Convert(err).Details(), func(detail any) bool {
		_, paced := detail.(*errdetails.RetryInfo)
		return paced
	})
}

// sample records a call, unless the key has lately made one of this method that was alike.
func (c *auditedCall) sample(ctx context.Context, r *coppicev1.AuditRecord, alike ...string) {
	_, _ = c.samples.get(strings.Join(append(alike, r.GetCaller().GetKeyId(), c.method), " "), func() (struct{}, error) {
		c.Trail.Add(logOf(ctx), r)
		return struct{}{}, nil
	})
}

// keep is for a change that has been made, and so cannot fail.
func (c *auditedCall) keep(ctx context.Context, org string, r *coppicev1.AuditRecord) {
	if c.Trail.Keep(ctx, org, r) != nil {
		c.Trail.Add(org, r)
	}
}

// auditUnary comes before a call is admitted, to see refusals.
func (b *Backend) auditUnary(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	if caller(ctx) == nil {
		return handler(ctx, req)
	}
	ctx, c := b.audit(ctx, info.FullMethod)
	c.hear(req)
	response, err := handler(ctx, req)
	c.end(ctx, response, err)
	return response, err
}

// announceUnary comes last, so that only a change that may be made takes an admin's room in the log.
func announceUnary(ctx context.Context, req any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	if c, ok := ctx.Value(auditedCallKey{}).(*auditedCall); ok {
		if err := c.begin(ctx); err != nil {
			return nil, err
		}
	}
	return handler(ctx, req)
}
