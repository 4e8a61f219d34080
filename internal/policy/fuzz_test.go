package policy

import (
	"net/netip"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// A rule's host is either a network or a name, and no parser confuses the two.
func FuzzHost(f *testing.F) {
	for _, host := range []string{"*.Example.com.", "192.0.2.0/24", "192.0.2.1", "1.0x7f", "::ffff:192.0.2.1", "a@b:1/c"} {
		f.Add(host)
	}
	f.Fuzz(func(t *testing.T, host string) {
		if host == "*" || checkHost(host) != nil {
			return
		}
		if network, is := ParseNetwork(host); is {
			require.True(t, network.Addr().Is4() && network == network.Masked())
			return
		}
		name := CanonicalHost(strings.TrimPrefix(host, "*."))
		require.True(t, IsDNSName(name))
		require.Equal(t, name, CanonicalHost(name))
		_, err := netip.ParseAddr(name)
		require.Error(t, err)
		parsed, err := url.Parse("https://" + name + ":1/")
		require.NoError(t, err)
		require.Equal(t, name, parsed.Hostname())
	})
}
