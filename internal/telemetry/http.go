package telemetry

import (
	"net/http"

	"go.opentelemetry.io/otel/attribute"
	otelcodes "go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"
)

// StartHTTPSpan starts the server span of an HTTP request, in the caller's trace if there is one.
func StartHTTPSpan(r *http.Request) (*http.Request, *Span) {
	if tracing == nil {
		return r, nil
	}
	ctx, span := startSpan(extractParent(r.Context(), r.Header.Get(parentHeader)), "HTTP", trace.SpanKindServer)
	return r.WithContext(ctx), span
}

// EndHTTP ends a span from StartHTTPSpan, and names it after the route that matched.
func (s *Span) EndHTTP(route string, status int) {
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
