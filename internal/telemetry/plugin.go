package telemetry

import (
	"context"
	"fmt"
	"strings"
	"time"

	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/plugins"
	pluginv1 "github.com/coppice/coppice/proto/coppice/plugin/v1"
)

var (
	pluginCalls     = NewCounter("plugin_calls_total", "Calls that the service has made to its plugins.", "plugin", "method", "code")
	pluginCallTimes = NewLatency("plugin_call_duration_seconds", "How long calls to plugins took.", "plugin", "method")
)

// pluginOptions adds metrics and traces to the calls to a plugin, named as KIND-NAME.
func pluginOptions(plugin string) []grpc.DialOption {
	return clientHook(func(ctx context.Context, fullMethod string) (context.Context, []grpc.CallOption) {
		if !strings.HasPrefix(fullMethod, "/coppice.") {
			return ctx, nil // Skip go-plugin's internal calls.
		}
		var trailer metadata.MD
		method, began := fullMethod[strings.LastIndex(fullMethod, "/")+1:], time.Now()
		ctx, span := startClientSpan(ctx, fullMethod)
		return ctx, []grpc.CallOption{grpc.Trailer(&trailer), grpc.OnFinish(func(err error) {
			pluginCalls.WithLabelValues(plugin, method, codeLabel(err)).Inc()
			pluginCallTimes.WithLabelValues(plugin, method).Observe(time.Since(began).Seconds())
			if encoded := trailer[plugins.TimelineKey]; span != nil && len(encoded) > 0 {
				tracing.recordTimeline(ctx, plugin, fullMethod[1:], encoded[0])
			}
			span.End(err)
		})}
	}).options()
}

// recordTimeline turns the timeline that a plugin returned into spans under the plugin's name.
// Plugins therefore need no exporter and no access to the trace receiver.
func (t *tracers) recordTimeline(ctx context.Context, plugin, method, encoded string) {
	var timeline pluginv1.Timeline
	if proto.Unmarshal([]byte(encoded), &timeline) != nil {
		return
	}
	tracer, ok := t.plugins.Load(plugin)
	if !ok {
		tracer, _ = t.plugins.LoadOrStore(plugin, t.tracerFor("coppice-"+plugin))
	}
	record := func(ctx context.Context, name string, kind trace.SpanKind, step *pluginv1.Step) context.Context {
		ctx, span := tracer.(trace.Tracer).Start(ctx, name, trace.WithSpanKind(kind), trace.WithTimestamp(step.GetStartTime().AsTime()))
		span.End(trace.WithTimestamp(step.GetEndTime().AsTime()))
		return ctx
	}
	ctx = record(ctx, method, trace.SpanKindServer, timeline.GetCall())
	for _, step := range timeline.GetSteps()[:min(len(timeline.GetSteps()), plugins.MaxSteps)] {
		record(ctx, fmt.Sprintf("%.64s", step.GetName()), trace.SpanKindInternal, step)
	}
}
