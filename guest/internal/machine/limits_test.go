//go:build long

package machine

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestListedConnectionsLimit(t *testing.T) {
	const established = "0: 02004064:C000 010200C0:01BB 01\n" // from the guest to 192.0.2.1:443
	table := filepath.Join(t.TempDir(), "tcp")
	for open, listed := range map[int]int{4095: 4095, 4096: 4096, 4097: 4096} {
		require.NoError(t, os.WriteFile(table, []byte(strings.Repeat(established, open)), 0o600))
		assert.Len(t, connectionsIn(table), listed)
	}
}
