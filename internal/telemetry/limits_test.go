package telemetry

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	pluginv1 "github.com/coppice/coppice/proto/coppice/plugin/v1"
)

func TestTheLimitOfAPluginsSteps(t *testing.T) {
	for _, steps := range []int{16, 17} {
		recorder := record(t, 1)
		told, err := proto.Marshal(&pluginv1.Timeline{Steps: slices.Repeat([]*pluginv1.Step{{Name: "step"}}, steps)})
		require.NoError(t, err)
		ctx, _ := Begin(t.Context(), "work")
		tracing.replay(ctx, "plugin", "call", string(told))
		assert.Len(t, recorder.Ended(), 1+16)
	}
}
