//go:build long

package secrets

import (
	"strings"
	"testing"
	"time"

	"github.com/pquerna/otp/totp"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/policy"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// An accepted binding has a host name that policies can match, and normalising it again changes nothing.
func FuzzBinding(f *testing.F) {
	f.Add("*.API.example.com.", "get", "/v1/*", "X-Api-Key")
	f.Add("a.test", "POST", "/a b/%7e", "Authorization")
	f.Add("*.co.uk", "*", "/a/../b", "Host")
	f.Fuzz(func(t *testing.T, host, method, path, header string) {
		binding := &coppicev1.Binding{Host: host, Methods: []string{method}, Paths: []string{path}, Position: &coppicev1.Binding_Header{Header: header}}
		accepted, err := normalise(&coppicev1.Secret{Name: "T", Bindings: []*coppicev1.Binding{binding}})
		if err != nil || len(host) > 253 || len(path) > 1000 {
			return
		}
		name := strings.TrimPrefix(accepted.GetBindings()[0].GetHost(), "*.")
		require.True(t, policy.IsDNSName(name) && name == policy.CanonicalHost(name), name)
		again, err := normalise(accepted)
		require.NoError(t, err)
		require.True(t, proto.Equal(accepted, again), "%v is not %v", accepted, again)
	})
}

func FuzzSeed(f *testing.F) {
	f.Add("jbsw y3dp ehpk 3pxp\r\n")
	f.Add("JBSWY3DPEHPK3PXPAA======")
	f.Add("JBSWY3DPEHPK3PXPA")
	f.Fuzz(func(t *testing.T, value string) {
		if seed, err := normaliseSeed([]byte(value)); err == nil {
			_, err := totp.GenerateCode(string(seed), time.Unix(0, 0))
			require.NoError(t, err, "an accepted seed generates codes")
		}
	})
}
