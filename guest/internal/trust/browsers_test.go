package trust

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestThePolicyReplacesWhateverIsThere(t *testing.T) {
	fresh, piped := filepath.Join(t.TempDir(), "policies", "managed"), t.TempDir()
	require.NoError(t, unix.Mkfifo(filepath.Join(piped, "coppice.json"), 0o644))
	require.NoError(t, addToBrowsers([]string{fresh, piped}, []byte("DER")))
	for _, dir := range []string{fresh, piped} {
		policy, err := os.ReadFile(filepath.Join(dir, "coppice.json"))
		require.NoError(t, err)
		assert.JSONEq(t, `{"CACertificates": ["REVS"]}`, string(policy))
	}
}
