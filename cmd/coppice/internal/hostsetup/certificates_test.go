package hostsetup

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/certs"
	"github.com/coppice/coppice/internal/textfile/textfiletest"
)

func TestPEMFilesSavedOnWindowsAreRead(t *testing.T) {
	clean, err := newAuthority()
	require.NoError(t, err)
	path, both := filepath.Join(t.TempDir(), "both.pem"), string(clean.Cert)+string(clean.Key)
	for how, saved := range textfiletest.OnWindows(both) {
		require.Equal(t, clean.Cert, onlyCertificates(saved), how)
		require.NoError(t, os.WriteFile(path, saved, 0o600))
		pair, err := readPair(path, path)
		require.NoError(t, err, how)
		require.Equal(t, certs.Pair{Cert: []byte(both), Key: []byte(both)}, pair, how)
	}
}
