// Package telemetry sets up a service's logs, Prometheus metrics and OpenTelemetry traces. Labels
// and spans never contain text from a user or a guest. The guest daemon and the CLI must not import
// this package, which would slow their start.
//
// The gRPC interceptors are not otelgrpc's, because it copies error messages into spans and does
// not limit the number of spans in a call.
package telemetry

import (
	"fmt"
	"log/slog"
	"os"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/pluginhost"
	"github.com/coppice/coppice/internal/rpc"
)

var enabled bool

// Enabled reports whether metrics or traces are configured. Check it before doing per-request work.
func Enabled() bool { return enabled }

// Start sets up telemetry according to settings. Call it before creating any server or connection,
// and call stop on exit to flush spans.
func Start(service string, settings config.Config) (stop func(), err error) {
	if err := setLog(os.Stderr, service, settings); err != nil {
		return nil, err
	}
	if settings.LogFormat == "json" {
		pluginhost.Output = pluginLog
	}
	if enabled = settings.Metrics.Listen != "" || settings.Tracing.Endpoint != ""; !enabled {
		return func() {}, nil
	}
	if settings.Tracing.Endpoint != "" {
		if tracing, err = newTracing(service, settings.Tracing); err != nil {
			return nil, fmt.Errorf("tracing.endpoint: %w", err)
		}
		rpc.ClientOptions = clientOptions()
	}
	rpc.ServerOptions, pluginhost.ClientOptions = serverOptions(), pluginOptions
	if settings.Metrics.Listen != "" {
		listener, err := rpc.ListenTCPOrUnix(settings.Metrics.Listen)
		if err != nil {
			return nil, fmt.Errorf("metrics.listen: %w", err)
		}
		go func() { slog.Warn("no longer serving metrics", "error", serveMetrics(listener, service)) }()
	}
	return tracing.flush, nil
}
