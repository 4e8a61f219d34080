package api

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	"buf.build/go/protovalidate"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/admission"
	"github.com/coppice/coppice/services/scheduler/internal/audit"
	"github.com/coppice/coppice/services/scheduler/internal/auth"
	"github.com/coppice/coppice/services/scheduler/internal/guestproxy"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// interceptor runs before every handler. In order, it authenticates the caller, authorizes
// the method, validates the request, checks the caller's scope and asks the policies. Every
// call whose caller is known is audited, whichever step refuses it.
type interceptor struct {
	auth      *auth.Checker
	admission *admission.Controller
	auditor   *audit.Auditor
	store     *store.Store
}

// incomingCall is a call whose caller has been authenticated.
type incomingCall struct {
	*interceptor
	method    string
	principal *auth.Principal
	audit     *audit.Call
}

func (i *interceptor) authenticate(ctx context.Context, method string) (*incomingCall, error) {
	principal, err := i.auth.Authenticate(ctx)
	if err != nil {
		return nil, err
	}
	return &incomingCall{i, method, principal, i.auditor.Start(ctx, principal.Caller, method)}, nil
}

func (i *interceptor) unary(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (response any, _ error) {
	if isHealthCheck(info.FullMethod) {
		return handler(ctx, req)
	}
	c, err := i.authenticate(ctx, info.FullMethod)
	if err != nil {
		return nil, err
	}
	c.audit.SetRequest(req.(proto.Message))
	err = c.run(ctx, auth.IsLongRunning(c.method), func(ctx context.Context) error {
		session, err := c.admit(ctx, req.(proto.Message))
		if err != nil {
			return err
		}
		// This comes after the checks, so that refused calls cannot use up the room that the
		// log reserves for administrative changes.
		if err := c.audit.RecordIntent(ctx); err != nil {
			return err
		}
		if response, err = handler(withSession(ctx, session), req); err == nil {
			c.showLoss(ctx, session, response)
		}
		return err
	})
	c.audit.Finish(ctx, response, err)
	return response, err
}

func (i *interceptor) stream(service any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	if isHealthCheck(info.FullMethod) {
		return handler(service, stream)
	}
	c, err := i.authenticate(stream.Context(), info.FullMethod)
	if err != nil {
		return err
	}
	audited := c.audit.WrapStream(stream, info.IsClientStream)
	err = c.run(stream.Context(), true, func(ctx context.Context) error {
		if err := c.audit.RecordIntent(ctx); err != nil {
			return err
		}
		return handler(service, &checkedStream{ServerStream: audited, call: c, ctx: ctx})
	})
	audited.Finish(err)
	return err
}

// run authorizes the method and calls serve. A long-running call is cancelled if its key
// expires or is revoked.
func (c *incomingCall) run(ctx context.Context, longRunning bool, serve func(context.Context) error) error {
	if err := c.auth.Authorize(ctx, c.principal, c.method); err != nil {
		return err
	}
	ctx = withPrincipal(ctx, c.principal)
	if longRunning {
		return c.auth.WhileKeyIsValid(ctx, c.principal.GetKeyId(), serve)
	}
	return serve(ctx)
}

// admit checks a unary call's request, or a stream's first. It returns the session that the
// request names, or nil.
func (c *incomingCall) admit(ctx context.Context, req proto.Message) (*store.Session, error) {
	session, err := c.checkRequest(ctx, req)
	c.audit.SetSession(session)
	if err != nil {
		return nil, err
	}
	result, err := c.admission.Admit(ctx, c.principal.Caller, req, session)
	c.audit.SetDecision(result.Decision, result.ApprovalID)
	if batch, ok := req.(*coppicev1.WriteFilesRequest); ok && (err == nil || result.Files != nil) {
		c.audit.SetBatch(batch, result.Files)
	}
	return result.Session, err
}

func (c *incomingCall) checkRequest(ctx context.Context, req proto.Message) (*store.Session, error) {
	if err := validate(req); err != nil {
		return nil, err
	}
	return c.auth.ScopeRequest(ctx, c.principal, c.method, req)
}

// checkedStream checks each request as the handler receives it. Policies see only the first,
// since the others carry just data.
type checkedStream struct {
	grpc.ServerStream
	call     *incomingCall
	ctx      context.Context
	admitted bool
}

func (s *checkedStream) Context() context.Context { return s.ctx }

func (s *checkedStream) RecvMsg(req any) error {
	if err := s.ServerStream.RecvMsg(req); err != nil {
		return err
	}
	if err := s.ctx.Err(); err != nil {
		return status.FromContextError(err).Err()
	}
	if s.admitted {
		_, err := s.call.checkRequest(s.ctx, req.(proto.Message))
		return err
	}
	session, err := s.call.admit(s.ctx, req.(proto.Message))
	if err == nil {
		s.ctx, s.admitted = withSession(s.ctx, session), true
	}
	return err
}

func validate(req proto.Message) error {
	err := protovalidate.Validate(req)
	var invalid *protovalidate.ValidationError
	if !errors.As(err, &invalid) {
		return err
	}
	return status.Errorf(codes.InvalidArgument, "%.500s", invalid.Violations[0].String())
}

// showLoss attaches a session's unreported loss, from before or during the call, to the response
// of a session or snapshot call. The loss stays unreported until a command or file call gets
// it, because that call may come from another client.
func (c *incomingCall) showLoss(ctx context.Context, before *store.Session, response any) {
	if before == nil || !belongsTo(c.method, &coppicev1.SessionService_ServiceDesc, &coppicev1.SnapshotService_ServiceDesc) {
		return
	}
	var loss *coppicev1.Loss
	if after, ok := response.(interface{ GetSession() *coppicev1.Session }); ok {
		loss = after.GetSession().GetUnreportedLoss()
	} else if after, err := c.store.Session(ctx, before.GetOrganisation(), before.GetId()); err == nil {
		loss = after.GetUnreportedLoss()
	}
	if loss = cmp.Or(loss, before.GetUnreportedLoss()); loss != nil {
		guestproxy.AttachLoss(ctx, loss)
	}
}

// isHealthCheck picks out the only calls that need no key. Load balancers make them.
func isHealthCheck(method string) bool { return belongsTo(method, &grpc_health_v1.Health_ServiceDesc) }

func belongsTo(method string, services ...*grpc.ServiceDesc) bool {
	return slices.ContainsFunc(services, func(service *grpc.ServiceDesc) bool {
		return strings.HasPrefix(method, "/"+service.ServiceName+"/")
	})
}
