package diskpressure

import (
	"testing"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	"github.com/coppice/coppice/services/node/internal/fake"
	"github.com/coppice/coppice/services/node/internal/sandbox"
	"github.com/coppice/coppice/services/node/internal/volume"
)

func TestLevelRisesBeforeTheReserveIsReached(t *testing.T) {
	for free, want := range map[uint64]nodev1.Pressure{
		110: nodev1.Pressure_PRESSURE_UNSPECIFIED,
		109: nodev1.Pressure_PRESSURE_HIGH,
		35:  nodev1.Pressure_PRESSURE_HIGH,
		34:  nodev1.Pressure_PRESSURE_CRITICAL,
	} {
		assert.Equal(t, want, Level(volume.Space{Size: 1000, Used: 1000 - free, Free: free, Reserve: 10}), "%d free", free)
	}
}

func TestOnlyDisksThatGrowTooMuchArePaused(t *testing.T) {
	m := fake.NewMachine(t)
	host := m.NewHost()
	var sandboxes []*sandbox.Sandbox
	launch := func() *fake.Guest {
		sb, err := host.Launch(t.Context(), sandbox.Spec{Size: fake.Size(), From: host.Volume.Template(fake.TemplateDigest)})
		require.NoError(t, err)
		sandboxes = append(sandboxes, sb)
		return m.LastGuest()
	}
	idle, writer := launch(), launch()

	base := takeSample(0, sandboxes)
	writer.SetDirtyBytes(maxGrowth - units.MiB)
	base = pauseGrowing(base, takeSample(0, sandboxes), maxGrowth)
	assert.True(t, writer.Running())

	// Growth adds up over several samples.
	writer.SetDirtyBytes(maxGrowth + units.MiB)
	pauseGrowing(base, takeSample(0, sandboxes), maxGrowth)
	assert.True(t, writer.Frozen())
	assert.Equal(t, pauseReason, sandboxes[1].Status().GetReason())
	assert.True(t, idle.Running())
}
