package telemetry

import (
	"context"
	"io"
	"log/slog"
	"strings"

	"go.opentelemetry.io/otel/trace"

	"github.com/coppice/coppice/internal/config"
)

func setLog(output io.Writer, service string, settings config.Config) error {
	var level slog.Level
	if err := level.UnmarshalText([]byte(settings.LogLevel)); err != nil {
		return err
	}
	options := &slog.HandlerOptions{Level: level}
	var handler slog.Handler = slog.NewTextHandler(output, options)
	if settings.LogFormat == "json" {
		handler = slog.NewJSONHandler(output, options)
	}
	slog.SetDefault(slog.New(tracedHandler{handler}).With("service", service))
	return nil
}

// tracedHandler adds the trace and span ids from the context to each log record.
type tracedHandler struct{ slog.Handler }

func (h tracedHandler) Handle(ctx context.Context, record slog.Record) error {
	if span := trace.SpanContextFromContext(ctx); span.IsSampled() {
		record = record.Clone()
		record.Add("trace_id", span.TraceID().String(), "span_id", span.SpanID().String())
	}
	return h.Handler.Handle(ctx, record)
}

func (h tracedHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return tracedHandler{h.Handler.WithAttrs(attrs)}
}

func (h tracedHandler) WithGroup(name string) slog.Handler {
	return tracedHandler{h.Handler.WithGroup(name)}
}

// pluginLog returns a writer that logs each line of a plugin's output.
func pluginLog(plugin string) io.Writer { return lineLog{slog.With("plugin", plugin)} }

type lineLog struct{ *slog.Logger }

func (l lineLog) Write(text []byte) (int, error) {
	for line := range strings.Lines(string(text)) {
		if line = strings.TrimSpace(line); line != "" {
			l.Warn(line)
		}
	}
	return len(text), nil
}
