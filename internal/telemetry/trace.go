package telemetry

import (
	"context"
	"log/slog"
	"net/url"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	otelcodes "go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/sdk/resource"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"
	"golang.org/x/time/rate"

	"github.com/coppice/coppice/internal/config"
)

const (
	tracesPath = "/v1/traces"
	// parentHeader is the W3C trace header. The other W3C headers can carry a caller's text, so
	// they are ignored.
	parentHeader = "traceparent"
	// maxCalls limits how many of a span's outgoing calls get child spans. A large upload makes
	// thousands.
	maxCalls   = 32
	exportTime = time.Second
)

// tracing is nil while tracing is off.
var tracing *tracers

// tracers holds the tracers of a service and of its plugins.
type tracers struct {
	own       trace.Tracer
	processor sdktrace.SpanProcessor
	sampler   sdktrace.Sampler
	plugins   sync.Map
}

func newTracing(service string, settings config.Tracing) (*tracers, error) {
	endpoint, err := url.Parse(settings.Endpoint)
	if err != nil {
		return nil, err
	}
	if !strings.HasSuffix(endpoint.Path, tracesPath) {
		endpoint = endpoint.JoinPath(tracesPath)
	}
	exporter, err := otlptracehttp.New(context.Background(), otlptracehttp.WithEndpointURL(endpoint.String()), otlptracehttp.WithHeaders(settings.Headers))
	if err != nil {
		return nil, err
	}
	logLimit := rate.Sometimes{Interval: time.Minute}
	otel.SetErrorHandler(otel.ErrorHandlerFunc(func(err error) {
		logLimit.Do(func() { slog.Warn("could not send spans", "error", err) })
	}))
	return newTracers(service, sdktrace.NewBatchSpanProcessor(exporter, sdktrace.WithBatchTimeout(exportTime)), settings.SampleRatio), nil
}

func newTracers(service string, processor sdktrace.SpanProcessor, ratio float64) *tracers {
	// Sampling depends only on the trace id, so all services agree and a caller's flag cannot raise
	// the ratio.
	sampler := sdktrace.TraceIDRatioBased(ratio)
	t := &tracers{processor: processor, sampler: sdktrace.ParentBased(sampler, sdktrace.WithRemoteParentSampled(sampler))}
	t.own = t.tracerFor("coppice-" + service)
	return t
}

func (t *tracers) tracerFor(program string) trace.Tracer {
	host, _ := os.Hostname()
	return sdktrace.NewTracerProvider(
		sdktrace.WithSpanProcessor(t.processor), sdktrace.WithSampler(t.sampler),
		sdktrace.WithResource(resource.NewSchemaless(attribute.String("service.name", program), attribute.String("host.name", host))),
	).Tracer("github.com/coppice/coppice")
}

// flush sends the buffered spans, with a timeout so that the receiver cannot delay shutdown.
func (t *tracers) flush() {
	if t != nil {
		ctx, cancel := context.WithTimeout(context.Background(), exportTime)
		defer cancel()
		_ = t.processor.Shutdown(ctx)
	}
}

// Span is a timed part of a trace. A nil Span is valid and records nothing.
type Span struct {
	span  trace.Span
	calls atomic.Int64
}

type spanKey struct{}

// StartSpan starts a span, and a new trace if ctx has none. attributes alternates names and values.
func StartSpan(ctx context.Context, name string, attributes ...string) (context.Context, *Span) {
	return startSpan(ctx, name, trace.SpanKindInternal, attributes...)
}

// StartChildSpan is like StartSpan, but does nothing unless ctx is already in a trace.
func StartChildSpan(ctx context.Context, name string, attributes ...string) (context.Context, *Span) {
	if !inTrace(ctx) {
		return ctx, nil
	}
	return StartSpan(ctx, name, attributes...)
}

func inTrace(ctx context.Context) bool {
	return tracing != nil && trace.SpanContextFromContext(ctx).IsValid()
}

func startSpan(ctx context.Context, name string, kind trace.SpanKind, attributes ...string) (context.Context, *Span) {
	if tracing == nil {
		return ctx, nil
	}
	ctx, span := tracing.own.Start(ctx, name, trace.WithSpanKind(kind))
	for ; len(attributes) > 0; attributes = attributes[2:] {
		span.SetAttributes(attribute.String(attributes[0], attributes[1]))
	}
	started := &Span{span: span}
	return context.WithValue(ctx, spanKey{}, started), started
}

// End ends the span. It records only the code of an error, since the message may contain anything.
func (s *Span) End(err error) {
	if s == nil {
		return
	}
	if err != nil {
		s.span.SetStatus(otelcodes.Error, codeLabel(err))
	}
	if untraced := s.calls.Load() - maxCalls; untraced > 0 {
		s.span.SetAttributes(attribute.Int64("coppice.calls_not_traced", untraced))
	}
	s.span.End()
}

// WithSpanOf returns ctx with caller's span, for work that outlives the caller's context.
func WithSpanOf(ctx, caller context.Context) context.Context {
	span, ok := caller.Value(spanKey{}).(*Span)
	if !ok {
		return ctx
	}
	return context.WithValue(trace.ContextWithSpan(ctx, span.span), spanKey{}, span)
}

// extractParent adds the trace in a traceparent header to ctx, if the header is valid.
func extractParent(ctx context.Context, parent string) context.Context {
	return propagation.TraceContext{}.Extract(ctx, propagation.MapCarrier{parentHeader: parent})
}

func traceparent(ctx context.Context) string {
	carrier := propagation.MapCarrier{}
	propagation.TraceContext{}.Inject(ctx, carrier)
	return carrier[parentHeader]
}

// Step runs do in a child span, if ctx is in a trace.
func Step(ctx context.Context, name string, do func() error) error {
	_, span := StartChildSpan(ctx, name)
	err := do()
	span.End(err)
	return err
}
