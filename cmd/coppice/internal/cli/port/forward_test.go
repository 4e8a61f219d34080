package port

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func FuzzPorts(f *testing.F) {
	for _, text := range []string{"80", ":80", "8080:080", "65536", "a.test:8443", "[::1]:1"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if local, remote, err := parsePorts(text); err == nil {
			require.NotZero(t, remote)
			require.True(t, strings.HasSuffix(text, fmt.Sprint(remote)))
			require.True(t, local == 0 || strings.HasPrefix(strings.TrimLeft(text, "0"), fmt.Sprint(local)))
		}
	})
}
