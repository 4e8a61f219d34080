package telemetry

import (
	"context"
	"slices"
	"strings"

	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
)

// clientHook runs before each outgoing call, and may change its context and add call options.
type clientHook func(ctx context.Context, fullMethod string) (context.Context, []grpc.CallOption)

func (hook clientHook) options() []grpc.DialOption {
	return []grpc.DialOption{
		grpc.WithChainUnaryInterceptor(func(ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
			ctx, more := hook(ctx, method)
			return invoke(ctx, method, req, reply, conn, append(slices.Clip(options), more...)...)
		}),
		grpc.WithChainStreamInterceptor(func(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string, open grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
			ctx, more := hook(ctx, method)
			return open(ctx, desc, conn, method, append(slices.Clip(options), more...)...)
		}),
	}
}

func clientOptions() []grpc.DialOption {
	return clientHook(func(ctx context.Context, fullMethod string) (context.Context, []grpc.CallOption) {
		ctx, span := startClientSpan(ctx, fullMethod)
		if span == nil {
			return ctx, nil
		}
		return ctx, []grpc.CallOption{grpc.OnFinish(span.End)}
	}).options()
}

// startClientSpan starts the span of an outgoing call, and propagates the trace.
func startClientSpan(ctx context.Context, fullMethod string) (context.Context, *Span) {
	var span *Span
	parent, ok := ctx.Value(spanKey{}).(*Span)
	switch {
	case !ok:
		return ctx, nil
	case untracedMethods[fullMethod] || parent.calls.Add(1) > maxCalls:
		// Send an unsampled parent, so that the server does not start a trace of its own.
		current := trace.SpanContextFromContext(ctx)
		ctx = trace.ContextWithSpanContext(ctx, current.WithTraceFlags(current.TraceFlags().WithSampled(false)))
	default:
		ctx, span = startSpan(ctx, strings.TrimPrefix(fullMethod, "/"), trace.SpanKindClient, "rpc.system", "grpc")
	}
	return metadata.AppendToOutgoingContext(ctx, parentHeader, traceparent(ctx)), span
}
