package api

import (
	"context"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// requestWait is how long a stream that was refused unread is given to say what it wanted.
const requestWait = 100 * time.Millisecond

// auditedStream records a download or a command at its first answer, since it may run for
// days, and an upload at its end.
type auditedStream struct {
	grpc.ServerStream
	ctx      context.Context
	call     *auditedCall
	upload   bool
	recorded bool
	answer   any
}

func (s *auditedStream) Context() context.Context { return s.ctx }

func (s *auditedStream) RecvMsg(req any) error {
	err := s.ServerStream.RecvMsg(req)
	if err == nil && !s.call.heard {
		s.call.hear(req)
	}
	return err
}

func (s *auditedStream) SendMsg(response any) error {
	if s.upload {
		s.answer = response
	} else if !s.recorded {
		s.recorded = true
		s.call.end(s.ctx, response, nil)
	}
	return s.ServerStream.SendMsg(response)
}

func (b *Backend) auditStream(service any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	if caller(stream.Context()) == nil {
		return handler(service, stream)
	}
	ctx, c := b.audit(stream.Context(), info.FullMethod)
	audited := &auditedStream{ServerStream: stream, ctx: ctx, call: c, upload: info.IsClientStream}
	err := handler(service, audited)
	refused := c.outcome(ctx, err) == coppicev1.AuditOutcome_AUDIT_OUTCOME_REFUSED
	if refused && !c.heard {
		if req := firstRequest(stream, info.FullMethod); req != nil {
			c.hear(req)
		}
	}
	if refused || !audited.recorded {
		c.end(ctx, audited.answer, err)
	}
	return err
}

// firstRequest reads what a stream has sent, or returns nil.
func firstRequest(stream grpc.ServerStream, method string) any {
	found, _ := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(strings.ReplaceAll(method[1:], "/", ".")))
	described, ok := found.(protoreflect.MethodDescriptor)
	if !ok {
		return nil
	}
	kind, err := protoregistry.GlobalTypes.FindMessageByName(described.Input().FullName())
	if err != nil {
		return nil
	}
	req, read := kind.New().Interface(), make(chan error, 1)
	go func() { read <- stream.RecvMsg(req) }()
	select {
	case err := <-read:
		if err == nil {
			return req
		}
	case <-time.After(requestWait):
	}
	return nil
}

func announceStream(service any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	if c, ok := stream.Context().Value(auditedCallKey{}).(*auditedCall); ok {
		if err := c.begin(stream.Context()); err != nil {
			return err
		}
	}
	return handler(service, stream)
}
