// Package telemetry is how a service is observed: logs, Prometheus' metrics and
// OpenTelemetry's traces. No label and no span holds a user's or a guest's text.
//
// The guest and the command line must not import it: it would slow their start.
package telemetry

import (
	"fmt"
	"log/slog"
	"os"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/pluginhost"
	"github.com/coppice/coppice/internal/rpc"
)

var on bool

// On reports whether metrics or traces have anywhere to go. What is done for each
// request asks first.
func On() bool { return on }

// Start observes the service as its settings ask, from now until stop. It comes before
// any server or connection is made.
func Start(service string, settings config.Config) (stop func(), err error) {
	if err := setLog(os.Stderr, service, settings); err != nil {
		return nil, err
	}
	if settings.LogFormat == "json" {
		pluginhost.Output = pluginLog
	}
	if on = settings.Metrics.Listen != "" || settings.Tracing.Endpoint != ""; !on {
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
		listener, err := rpc.ListenAnywhere(settings.Metrics.Listen)
		if err != nil {
			return nil, fmt.Errorf("metrics.listen: %w", err)
		}
		go func() { slog.Warn("no longer serving metrics", "error", serveMetrics(listener, service)) }()
	}
	return tracing.flush, nil
}
