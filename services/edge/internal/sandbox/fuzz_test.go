package sandbox

import (
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/policy"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// A token is valid only for its own sandbox and purpose, and no other text is valid.
func FuzzToken(f *testing.F) {
	all := &Sandboxes{Secret: []byte("secret")}
	token := all.Token(Access, "one", "key")
	f.Add("one", token)
	f.Add("one key", "-"+strings.TrimPrefix(token, "key-"))
	f.Fuzz(func(t *testing.T, sandboxID, given string) {
		require.Empty(t, all.TokenKeyID(Traffic, sandboxID, given))
		require.Equal(t, sandboxID == "one" && given == token, all.TokenKeyID(Access, sandboxID, given) != "")
	})
}

// An address is reachable if it is allowed, or else not denied.
func FuzzReachable(f *testing.F) {
	f.Add("192.0.2.9/24", "192.0.2.7", "192.0.2.8")
	f.Add("0.0.0.0/0", "*.example.com", "192.0.2.8")
	f.Add("::/0", "2001:db8::1", "192.0.2.8")
	f.Fuzz(func(t *testing.T, deny, allow, target string) {
		address, _ := netip.ParseAddr(target)
		hosts, err := Network{DenyOut: []string{deny}, AllowOut: []string{allow}}.reachable(true)
		if err != nil || !address.Is4() {
			return
		}
		covers := func(host string) bool {
			network, _ := policy.ParseNetwork(host)
			return network.Contains(address)
		}
		require.Equal(t, covers(allow) || !covers(deny), slices.ContainsFunc(hosts, covers))
	})
}

// A header's value keeps all its text, and each reference becomes a granted secret.
func FuzzHeader(f *testing.F) {
	for _, value := range []string{"Bearer ${e2b.secrets.a}", "${e2b.secrets.a}${e2b.secrets.A}-${x}", "${e2b.other}", ""} {
		f.Add(value)
	}
	f.Fuzz(func(t *testing.T, value string) {
		egress := &coppicev1.Egress{}
		if addHeader(egress, "a.test", "X-Key", value) != nil {
			return
		}
		var joined string
		for _, part := range egress.GetHeaders()[0].GetValue() {
			joined += part.GetText() + part.GetSecret()
			require.True(t, part.GetSecret() == "" || slices.Contains(egress.GetSecrets(), part.GetSecret()))
		}
		require.Equal(t, reference.ReplaceAllStringFunc(value, func(found string) string {
			return SecretName(found[len("${e2b.secrets.") : len(found)-1])
		}), joined)
	})
}
