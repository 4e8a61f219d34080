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

// pluginOptions observes the calls to a plugin, which is named as KIND-NAME.
func pluginOptions(plugin string) []grpc.DialOption {
	return observer(func(ctx context.Context, fullMethod string) (context.Context, []grpc.CallOption) {
		if !strings.HasPrefix(fullMethod, "/coppice.") {
			return ctx, nil // It is go-plugin's own.
		}
		var trailer metadata.MD
		method, began := fullMethod[strings.LastIndex(fullMethod, "/")+1:], time.Now()
		ctx, span := call(ctx, fullMethod)
		return ctx, []grpc.CallOption{grpc.Trailer(&trailer), grpc.OnFinish(func(err error) {
			pluginCalls.WithLabelValues(plugin, method, codeLabel(err)).Inc()
			pluginCallTimes.WithLabelValues(plugin, method).Observe(time.Since(began).Seconds())
			if told := trailer[plugins.TimelineKey]; span != nil && len(told) > 0 {
				tracing.replay(ctx, plugin, fullMethod[1:], told[0])
			}
			span.End(err)
		})}
	}).options()
}

// replay makes spans, in a plugin's name, of what it says that it did in a call. So a
// plugin needs no exporter, and no way to the receiver.
func (t *tracers) replay(ctx context.Context, plugin, method, told string) {
	var timeline pluginv1.Timeline
	if proto.Unmarshal([]byte(told), &timeline) != nil {
		return
	}
	tracer, ok := t.plugins.Load(plugin)
	if !ok {
		tracer, _ = t.plugins.LoadOrStore(plugin, t.named("coppice-"+plugin))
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
