package sandbox

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func TestWhatIsReachable(t *testing.T) {
	for name, c := range map[string]struct {
		network  Network
		internet bool
		want     []string
	}{
		"by default, all":              {Network{}, true, []string{"*", "0.0.0.0/0"}},
		"without the internet, none":   {Network{}, false, nil},
		"a denial closes names too":    {Network{DenyOut: []string{"128.0.0.0/2"}}, true, []string{"0.0.0.0/1", "192.0.0.0/2"}},
		"an allowance beats a denial":  {Network{DenyOut: []string{"0.0.0.0/0"}, AllowOut: []string{"192.0.2.7", "*.example.com"}}, true, []string{"*.example.com", "192.0.2.7/32"}},
		"a real host among the names":  {Network{AllowOut: []string{"29.1.2.3"}}, true, []string{"*", "29.1.2.3/32", "0.0.0.0/0"}},
		"allowing all opens names too": {Network{DenyOut: []string{"192.0.2.7"}, AllowOut: []string{"0.0.0.0/0"}}, true, []string{"*", "0.0.0.0/0"}},
	} {
		hosts, err := c.network.reachable(c.internet)
		require.NoError(t, err, name)
		assert.Equal(t, c.want, hosts, name)
	}
	_, err := Network{DenyOut: []string{"example.com"}}.reachable(true)
	assert.ErrorContains(t, err, "addresses and CIDRs")
}

func TestOnlyReferencesToSecretsAreFilledIn(t *testing.T) {
	var egress coppicev1.Egress
	require.NoError(t, addHeader(&egress, "example.com", "X", "${HOME} ${e2b.secrets.One}${e2b.secrets.one}!"))
	var parts []string
	for _, part := range egress.GetHeaders()[0].GetValue() {
		parts = append(parts, part.GetText()+part.GetSecret())
	}
	assert.Equal(t, []string{"${HOME} ", SecretName("one"), SecretName("one"), "!"}, parts)
	assert.Equal(t, []string{SecretName("one")}, egress.GetSecrets())
	assert.ErrorContains(t, addHeader(&egress, "example.com", "X", "${e2b.identity.tokens.aws}"), "fills in only")
}
