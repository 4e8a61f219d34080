package telemetry

import (
	"context"
	"slices"
	"strings"

	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
)

// observer is told of a call that is about to be made, and may add to it.
type observer func(ctx context.Context, fullMethod string) (context.Context, []grpc.CallOption)

func (o observer) options() []grpc.DialOption {
	return []grpc.DialOption{
		grpc.WithChainUnaryInterceptor(func(ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
			ctx, more := o(ctx, method)
			return invoke(ctx, method, req, reply, conn, append(slices.Clip(options), more...)...)
		}),
		grpc.WithChainStreamInterceptor(func(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string, open grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
			ctx, more := o(ctx, method)
			return open(ctx, desc, conn, method, append(slices.Clip(options), more...)...)
		}),
	}
}

func clientOptions() []grpc.DialOption {
	return observer(func(ctx context.Context, fullMethod string) (context.Context, []grpc.CallOption) {
		ctx, span := call(ctx, fullMethod)
		if span == nil {
			return ctx, nil
		}
		return ctx, []grpc.CallOption{grpc.OnFinish(span.End)}
	}).options()
}

// call begins the span of an outgoing call, and passes the trace on.
func call(ctx context.Context, fullMethod string) (context.Context, *Span) {
	var span *Span
	parent, ok := ctx.Value(spanKey{}).(*Span)
	switch {
	case !ok:
		return ctx, nil
	case pieces[fullMethod] || parent.calls.Add(1) > maxCalls:
		// So that the callee does not begin a trace of its own.
		within := trace.SpanContextFromContext(ctx)
		ctx = trace.ContextWithSpanContext(ctx, within.WithTraceFlags(within.TraceFlags().WithSampled(false)))
	default:
		ctx, span = begin(ctx, strings.TrimPrefix(fullMethod, "/"), trace.SpanKindClient, "rpc.system", "grpc")
	}
	return metadata.AppendToOutgoingContext(ctx, parentHeader, parentOf(ctx)), span
}
