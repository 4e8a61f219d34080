package discovery

import (
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/textfile/textfiletest"
)

func FuzzAddressFile(f *testing.F) {
	f.Add("a.test:1\n\n[::1]:2 b:3\n")
	f.Add("a:1 :2")
	path := filepath.Join(f.TempDir(), "schedulers")
	f.Fuzz(func(t *testing.T, text string) {
		read := func(saved []byte) ([]string, error) {
			require.NoError(t, os.WriteFile(path, saved, 0o600))
			return readFile(path)
		}
		addresses, err := read([]byte(text))
		if err != nil || len(text) > maxFileSize/8 {
			return
		}
		require.NotEmpty(t, addresses)
		for _, address := range addresses {
			host, port, _ := net.SplitHostPort(address)
			require.True(t, host != "" && port != "" && !strings.ContainsAny(address, " \r\n"), "%q", address)
		}
		for how, saved := range textfiletest.OnWindows(text + "\n") {
			same, err := read(saved)
			require.NoError(t, err, how)
			require.Equal(t, addresses, same, how)
		}
	})
}
