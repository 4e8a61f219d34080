package cliflag

import (
	"strings"
	"testing"

	"github.com/spf13/pflag"
	"github.com/stretchr/testify/require"
)

// What a flag prints can be parsed again, to the same value.
func FuzzFlags(f *testing.F) {
	for _, text := range []string{
		"GET,head *.Example.com:80,8443", "tcp://db.test:*", "192.0.2.0/24", "1.5GiB", "1e30", "100/1m", "5/d", "1/1.5 days", "user:a:b", "org", "K=V=,", "65535",
	} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		flags := func() []pflag.Value {
			return []pflag.Value{new(HostRules), new(Size), new(Limit), new(Rate), new(Scope), new(Ports), Pairs{}}
		}
		for i, flag := range flags() {
			// A preset is shown as its rules.
			if flag.Set(text) != nil || strings.HasPrefix(strings.TrimSpace(text), "@") {
				continue
			}
			again := flags()[i]
			require.NoError(t, again.Set(flag.String()), "%T shows %q", flag, flag)
			require.Equal(t, flag.String(), again.String())
		}
	})
}
