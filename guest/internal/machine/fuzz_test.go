//go:build long

package machine

import (
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// A new host name replaces the previous one, and the guest's own lines are kept.
func FuzzHosts(f *testing.F) {
	f.Add("")
	f.Add("127.0.0.1 localhost\r\n127.0.1.1\told " + ownLine + "\n192.0.2.1 mine # localhost")
	f.Add("127.0.0.1 localhost " + ownLine)
	f.Fuzz(func(t *testing.T, old string) {
		named := hosts(old, "two")
		require.Equal(t, named, hosts(hosts(old, "one"), "two"))
		require.True(t, slices.Contains(strings.Fields(strings.ReplaceAll(named, "#", " ")), "localhost"))
		for line := range strings.Lines(old) {
			if !strings.Contains(line, ownLine) {
				require.Contains(t, named, line)
			}
		}
	})
}

func FuzzEndpoint(f *testing.F) {
	f.Add("0100007F:0050")
	f.Add("0000000000000000FFFF00000100007F:1F90")
	f.Fuzz(func(t *testing.T, text string) {
		endpoint := parseEndpoint(text)
		var printed string
		for word := range slices.Chunk(endpoint.Addr().AsSlice(), 4) {
			printed += fmt.Sprintf("%08X", binary.NativeEndian.Uint32(word))
		}
		require.False(t, endpoint.Addr().Is4In6())
		require.Equal(t, endpoint, parseEndpoint(fmt.Sprintf("%s:%04X", printed, endpoint.Port())))
	})
}
