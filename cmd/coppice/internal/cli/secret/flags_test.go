package secret

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func FuzzHostPort(f *testing.F) {
	for _, text := range []string{"80", ":80", "8080:080", "65536", "a.test:8443", "[::1]:1"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if host, port, err := splitPort(text); err == nil && host != text {
			require.Contains(t, text, host)
			require.True(t, port > 0 && port < 1<<16 && strings.HasSuffix(text, fmt.Sprint(port)))
		}
	})
}
