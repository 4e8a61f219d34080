package telemetry

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	pluginv1 "github.com/coppice/coppice/proto/coppice/plugin/v1"
)

func TestPluginStepLimit(t *testing.T) {
	for _, steps := range []int{16, 17} {
		recorder := record(t, 1)
		encoded, err := proto.Marshal(&pluginv1.Timeline{Steps: slices.Repeat([]*pluginv1.Step{{Name: "step"}}, steps)})
		require.NoError(t, err)
		ctx, _ := StartSpan(t.Context(), "work")
		tracing.recordTimeline(ctx, "plugin", "call", string(encoded))
		assert.Len(t, recorder.Ended(), 1+16)
	}
}
