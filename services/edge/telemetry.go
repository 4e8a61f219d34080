package main

import (
	"cmp"
	"fmt"
	"net/http"
	"strings"

	"github.com/felixge/httpsnoop"

	"github.com/coppice/coppice/internal/telemetry"
)

var (
	requests     = telemetry.NewCounter("http_requests_total", "Requests that the edge has answered.", "route", "status")
	requestTimes = telemetry.NewLatency("http_request_duration_seconds", "How long requests took, and streams lasted.", "route")
)

// withTelemetry counts requests by route, and traces those for the edge's own APIs. Requests for a
// sandbox are passed on unchanged.
func withTelemetry(next http.Handler) http.Handler {
	if !telemetry.Enabled() {
		return next
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var span *telemetry.Span
		var route string
		switch {
		case r.Header.Get("E2b-Sandbox-Id") != "" || portHost.MatchString(strings.ToLower(r.Host)):
			route = "sandbox"
		case r.URL.Path == "/health" || r.URL.Path == "/files":
			route = r.URL.Path
		case r.URL.Path == "/mcp":
			route = r.URL.Path
			fallthrough
		default:
			r, span = telemetry.StartHTTPSpan(r)
		}
		served := httpsnoop.Metrics{Code: http.StatusOK}
		// Deferred, because an aborted stream ends in a panic.
		defer func() {
			route = cmp.Or(route, r.Pattern, "other")
			requests.WithLabelValues(route, fmt.Sprintf("%dxx", served.Code/100)).Inc()
			requestTimes.WithLabelValues(route).Observe(served.Duration.Seconds())
			span.EndHTTP(route, served.Code)
		}()
		served.CaptureMetrics(w, func(w http.ResponseWriter) { next.ServeHTTP(w, r) })
	})
}
