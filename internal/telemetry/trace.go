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
	// parentHeader is W3C's. Its other headers would carry a caller's text, and are not read.
	parentHeader = "traceparent"
	// maxCalls is how many of a span's calls are spans too. A large upload makes thousands.
	maxCalls   = 32
	exportTime = time.Second
)

// tracing is nil while that is off.
var tracing *tracers

// tracers sends the spans of a service, and of its plugins.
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
	seldom := rate.Sometimes{Interval: time.Minute}
	otel.SetErrorHandler(otel.ErrorHandlerFunc(func(err error) {
		seldom.Do(func() { slog.Warn("could not send spans", "error", err) })
	}))
	return newTracers(service, sdktrace.NewBatchSpanProcessor(exporter, sdktrace.WithBatchTimeout(exportTime)), settings.SampleRatio), nil
}

func newTracers(service string, processor sdktrace.SpanProcessor, ratio float64) *tracers {
	// The trace's id decides, so services agree, and a caller's flag does not raise the share.
	share := sdktrace.TraceIDRatioBased(ratio)
	t := &tracers{processor: processor, sampler: sdktrace.ParentBased(share, sdktrace.WithRemoteParentSampled(share))}
	t.own = t.named("coppice-" + service)
	return t
}

func (t *tracers) named(program string) trace.Tracer {
	host, _ := os.Hostname()
	return sdktrace.NewTracerProvider(
		sdktrace.WithSpanProcessor(t.processor), sdktrace.WithSampler(t.sampler),
		sdktrace.WithResource(resource.NewSchemaless(attribute.String("service.name", program), attribute.String("host.name", host))),
	).Tracer("github.com/coppice/coppice")
}

// flush sends what waits, unless the receiver keeps the service from stopping.
func (t *tracers) flush() {
	if t != nil {
		ctx, cancel := context.WithTimeout(context.Background(), exportTime)
		defer cancel()
		_ = t.processor.Shutdown(ctx)
	}
}

// Span is a timed part of a trace. A nil one is not traced.
type Span struct {
	span  trace.Span
	calls atomic.Int64
}

type spanKey struct{}

// Begin starts a span, and a trace if ctx has none. The attributes are names and values in turn.
func Begin(ctx context.Context, name string, attributes ...string) (context.Context, *Span) {
	return begin(ctx, name, trace.SpanKindInternal, attributes...)
}

// Continue is Begin only within a trace.
func Continue(ctx context.Context, name string, attributes ...string) (context.Context, *Span) {
	if !inTrace(ctx) {
		return ctx, nil
	}
	return Begin(ctx, name, attributes...)
}

func inTrace(ctx context.Context) bool {
	return tracing != nil && trace.SpanContextFromContext(ctx).IsValid()
}

func begin(ctx context.Context, name string, kind trace.SpanKind, attributes ...string) (context.Context, *Span) {
	if tracing == nil {
		return ctx, nil
	}
	ctx, span := tracing.own.Start(ctx, name, trace.WithSpanKind(kind))
	for ; len(attributes) > 0; attributes = attributes[2:] {
		span.SetAttributes(attribute.String(attributes[0], attributes[1]))
	}
	begun := &Span{span: span}
	return context.WithValue(ctx, spanKey{}, begun), begun
}

// End ends the span. Of an error it keeps only the code, since the message may quote anything.
func (s *Span) End(err error) {
	if s == nil {
		return
	}
	if err != nil {
		s.span.SetStatus(otelcodes.Error, codeLabel(err))
	}
	if hidden := s.calls.Load() - maxCalls; hidden > 0 {
		s.span.SetAttributes(attribute.Int64("coppice.calls_not_traced", hidden))
	}
	s.span.End()
}

// Carry returns life within the trace of caller, for work that must outlast its caller.
func Carry(life, caller context.Context) context.Context {
	span, ok := caller.Value(spanKey{}).(*Span)
	if !ok {
		return life
	}
	return context.WithValue(trace.ContextWithSpan(life, span.span), spanKey{}, span)
}

// join puts ctx in the trace that a caller has named, if it has.
func join(ctx context.Context, parent string) context.Context {
	return propagation.TraceContext{}.Extract(ctx, propagation.MapCarrier{parentHeader: parent})
}

func parentOf(ctx context.Context) string {
	carrier := propagation.MapCarrier{}
	propagation.TraceContext{}.Inject(ctx, carrier)
	return carrier[parentHeader]
}

// Step runs do as a span of the trace that ctx is in, if any.
func Step(ctx context.Context, name string, do func() error) error {
	_, span := Continue(ctx, name)
	err := do()
	span.End(err)
	return err
}
