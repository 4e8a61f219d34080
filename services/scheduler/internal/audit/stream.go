package audit

import (
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// firstRequestTimeout is how long to wait for the request of a stream that was refused before
// it was read, so that the record can say what was asked for.
const firstRequestTimeout = 100 * time.Millisecond

// Stream records a streaming call. A download or a command may run for days, so it is
// recorded at its first response. An upload is recorded when it ends.
type Stream struct {
	grpc.ServerStream
	call         *Call
	upload       bool
	recorded     bool
	lastResponse any
}

// WrapStream returns the stream that the handler must use. The stream's Finish replaces the call's.
func (c *Call) WrapStream(stream grpc.ServerStream, upload bool) *Stream {
	return &Stream{ServerStream: stream, call: c, upload: upload}
}

// RecvMsg implements grpc.ServerStream.
func (s *Stream) RecvMsg(req any) error {
	err := s.ServerStream.RecvMsg(req)
	if err == nil && !s.call.hasRequest {
		s.call.SetRequest(req.(proto.Message))
	}
	return err
}

// SendMsg implements grpc.ServerStream.
func (s *Stream) SendMsg(response any) error {
	if s.upload {
		s.lastResponse = response
	} else if !s.recorded {
		s.recorded = true
		s.call.Finish(s.Context(), response, nil)
	}
	return s.ServerStream.SendMsg(response)
}

// Finish records the outcome if the stream has not been recorded yet. A refusal, as when the
// key is revoked in mid-stream, is always recorded.
func (s *Stream) Finish(err error) {
	refused := s.call.outcome(err) == coppicev1.AuditOutcome_AUDIT_OUTCOME_REFUSED
	if refused && !s.call.hasRequest {
		if req := readFirstRequest(s.ServerStream, s.call.method); req != nil {
			s.call.SetRequest(req)
		}
	}
	if refused || !s.recorded {
		s.call.Finish(s.Context(), s.lastResponse, err)
	}
}

// readFirstRequest returns nil if no request arrives in time.
func readFirstRequest(stream grpc.ServerStream, method string) proto.Message {
	found, _ := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(strings.ReplaceAll(method[1:], "/", ".")))
	descriptor, ok := found.(protoreflect.MethodDescriptor)
	if !ok {
		return nil
	}
	requestType, err := protoregistry.GlobalTypes.FindMessageByName(descriptor.Input().FullName())
	if err != nil {
		return nil
	}
	req, received := requestType.New().Interface(), make(chan error, 1)
	go func() { received <- stream.RecvMsg(req) }()
	select {
	case err := <-received:
		if err == nil {
			return req
		}
	case <-time.After(firstRequestTimeout):
	}
	return nil
}
