package telemetry

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/rpc"
	pluginv1 "github.com/coppice/coppice/proto/coppice/plugin/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func record(t *testing.T, ratio float64) *tracetest.SpanRecorder {
	recorder := tracetest.NewSpanRecorder()
	tracing = newTracers("test", recorder, ratio)
	t.Cleanup(func() { tracing, rpc.ClientOptions = nil, nil })
	return recorder
}

// untracedPeer is a plugin or guest without tracing support.
type untracedPeer struct {
	pluginv1.UnimplementedPluginServiceServer
	received chan metadata.MD
}

func (o untracedPeer) Configure(ctx context.Context, _ *pluginv1.ConfigureRequest) (*pluginv1.ConfigureResponse, error) {
	received, _ := metadata.FromIncomingContext(ctx)
	o.received <- received
	return &pluginv1.ConfigureResponse{}, nil
}

// callUntracedPeer makes a call within a trace, and returns the metadata that the peer received.
func callUntracedPeer(t *testing.T, dial func(string, ...grpc.DialOption) (*grpc.ClientConn, error), options ...grpc.DialOption) metadata.MD {
	listener, err := rpc.ListenTCPOrUnix("127.0.0.1:0")
	require.NoError(t, err)
	server, peer := grpc.NewServer(), untracedPeer{received: make(chan metadata.MD, 1)}
	pluginv1.RegisterPluginServiceServer(server, peer)
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()
	conn, err := dial(listener.Addr().String(), options...)
	require.NoError(t, err)
	defer conn.Close()
	ctx, _ := StartSpan(t.Context(), "work")
	_, err = pluginv1.NewPluginServiceClient(conn).Configure(ctx, &pluginv1.ConfigureRequest{})
	require.NoError(t, err)
	return <-peer.received
}

func TestAPluginWithoutTracingIsTimedByItsHost(t *testing.T) {
	recorder := record(t, 1)
	assert.Contains(t, callUntracedPeer(t, rpc.DialGuest, pluginOptions("storage-other")...), parentHeader)
	require.Len(t, recorder.Ended(), 1)
	assert.Equal(t, "coppice.plugin.v1.PluginService/Configure", recorder.Ended()[0].Name())
}

func TestGuestGetsNoTraceContext(t *testing.T) {
	record(t, 1)
	rpc.ClientOptions = clientOptions()
	assert.Contains(t, callUntracedPeer(t, rpc.Dial), parentHeader)
	assert.NotContains(t, callUntracedPeer(t, rpc.DialGuest), parentHeader)
}

func TestChildSpansAreCapped(t *testing.T) {
	recorder := record(t, 1)
	ctx, work := StartSpan(t.Context(), "work")
	for range maxCalls + 5 {
		out, span := startClientSpan(WithSpanOf(context.Background(), ctx), coppicev1.SessionService_GetSession_FullMethodName)
		sent, _ := metadata.FromOutgoingContext(out)
		require.NoError(t, observeCall(metadata.NewIncomingContext(t.Context(), sent), coppicev1.SessionService_GetSession_FullMethodName, func(context.Context) error { return nil }))
		span.End(nil)
	}
	work.End(nil)
	require.Len(t, recorder.Ended(), 2*maxCalls+1)
	assert.Contains(t, recorder.Ended()[2*maxCalls].Attributes(), attribute.Int64("coppice.calls_not_traced", 5))
}

func TestCallerCannotRaiseSampleRatio(t *testing.T) {
	for ratio, spans := range map[float64]int{0: 0, 1: 1} {
		recorder := record(t, ratio)
		ctx := metadata.NewIncomingContext(t.Context(), metadata.Pairs(parentHeader, "00-c0000000000000000000000000000001-00000000000000aa-01"))
		require.NoError(t, observeCall(ctx, coppicev1.SessionService_GetSession_FullMethodName, func(context.Context) error { return nil }))
		assert.Len(t, recorder.Ended(), spans)
	}
}

func TestPeersCannotCreateLabelValues(t *testing.T) {
	assert.Equal(t, unknown, methodLabel("/coppice.v1.SessionService/Invented"))
	assert.Equal(t, "Unknown", codeLabel(status.Error(codes.Code(4711), "from a guest")))
}

func TestNoAllocationsWhileTracingIsOff(t *testing.T) {
	ctx := t.Context()
	assert.Zero(t, testing.AllocsPerRun(10, func() {
		ctx, span := StartSpan(WithSpanOf(ctx, ctx), "work", "name", "value")
		_, step := StartChildSpan(ctx, "step")
		step.End(nil)
		span.End(nil)
	}))
}
