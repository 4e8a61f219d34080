package telemetry

import (
	"net/http"

	"go.opentelemetry.io/otel/attribute"
	otelcodes "go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"
)

// BeginRequest is Begin for an HTTP request, within its caller's trace if it names one.
func BeginRequest(r *http.Request) (*http.Request, *Span) {
	if tracing == nil {
		return r, nil
	}
	ctx, span := begin(join(r.Context(), r.Header.Get(parentHeader)), "HTTP", trace.SpanKindServer)
	return r.WithContext(ctx), span
}

// EndRequest ends such a span, whose route is known only now.
func (s *Span) EndRequest(route string, status int) {
	if s == nil {
		return
	}
	s.span.SetName(route)
	s.span.SetAttributes(attribute.Int("http.response.status_code", status))
	if status >= http.StatusInternalServerError {
		s.span.SetStatus(otelcodes.Error, http.StatusText(status))
	}
	s.End(nil)
}
