package pool

import (
	"os"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/services/node/internal/fake"
)

func TestTheLimitOfBootedTemplates(t *testing.T) {
	host := fake.NewMachine(t).NewHost()
	v, p, made := host.Volume, &Pool{host: host}, 0
	keptAfter := func(count int, unused time.Duration) int {
		for range count {
			made++
			base := string(v.Base(strconv.Itoa(made)))
			require.NoError(t, os.Mkdir(base, 0o700))
			require.NoError(t, os.Chtimes(base, time.Time{}, time.Now().Add(-unused)))
		}
		p.evictBases()
		keys, err := v.Bases()
		require.NoError(t, err)
		return len(keys)
	}
	assert.Equal(t, 16, keptAfter(16, 11*time.Minute))
	assert.Equal(t, 16, keptAfter(1, 11*time.Minute))
	assert.Equal(t, 17, keptAfter(17, 9*time.Minute))
}
