package telemetry

import (
	"context"
	"log/slog"
	"strings"
	"time"

	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// unknown is the label for a value that a peer made up, which would otherwise create a new series.
const unknown = "unknown"

var (
	calls     = NewCounter("calls_total", "Calls that the service has answered.", "method", "code")
	callTimes = NewLatency("call_duration_seconds", "How long calls took, and streams lasted.", "method")

	// untracedMethods are the public methods that are called once for each chunk of a stream.
	untracedMethods = map[string]bool{
		coppicev1.ProcessService_WriteInput_FullMethodName:     true,
		coppicev1.ProcessService_ResizeTerminal_FullMethodName: true,
		coppicev1.PortService_ReadConnection_FullMethodName:    true,
		coppicev1.PortService_WriteConnection_FullMethodName:   true,
	}
)

func serverOptions() []grpc.ServerOption {
	return []grpc.ServerOption{
		grpc.ChainUnaryInterceptor(func(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (reply any, err error) {
			err = observeCall(ctx, info.FullMethod, func(ctx context.Context) error {
				reply, err = handler(ctx, req)
				return err
			})
			return reply, err
		}),
		grpc.ChainStreamInterceptor(func(service any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
			return observeCall(stream.Context(), info.FullMethod, func(ctx context.Context) error { return handler(service, streamWithContext{stream, ctx}) })
		}),
	}
}

type streamWithContext struct {
	grpc.ServerStream
	ctx context.Context
}

func (s streamWithContext) Context() context.Context { return s.ctx }

// observeCall records metrics and a span for an incoming call. Only public API calls start a new
// trace, so reports, ticks and health checks are not traced.
func observeCall(ctx context.Context, fullMethod string, handle func(context.Context) error) error {
	var span *Span
	method, began := methodLabel(fullMethod), time.Now()
	if tracing != nil && !untracedMethods[fullMethod] {
		if parents := metadata.ValueFromIncomingContext(ctx, parentHeader); len(parents) > 0 {
			ctx = extractParent(ctx, parents[0])
		}
		if inTrace(ctx) || strings.HasPrefix(method, "coppice.v1.") {
			ctx, span = startSpan(ctx, method, trace.SpanKindServer, "rpc.system", "grpc")
		}
	}
	err := handle(ctx)
	code, took := codeLabel(err), time.Since(began)
	calls.WithLabelValues(method, code).Inc()
	callTimes.WithLabelValues(method).Observe(took.Seconds())
	if span != nil {
		slog.DebugContext(ctx, "answered a call", "method", method, "code", code, "seconds", took.Seconds())
	}
	span.End(err)
	return err
}

// methodLabel returns SERVICE/METHOD, or unknown if there is no such method.
func methodLabel(fullMethod string) string {
	method := strings.TrimPrefix(fullMethod, "/")
	found, _ := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(strings.Replace(method, "/", ".", 1)))
	if _, ok := found.(protoreflect.MethodDescriptor); !ok {
		return unknown
	}
	return method
}

// codeLabel returns the name of err's gRPC code. A guest may answer with any number, so undefined
// codes count as Unknown.
func codeLabel(err error) string {
	answer, ok := status.FromError(err)
	if !ok {
		answer = status.FromContextError(err)
	}
	if answer.Code() > codes.Unauthenticated {
		return codes.Unknown.String()
	}
	return answer.Code().String()
}
