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

// A binding that is kept names a host that policies can see, and can be set again as it is listed.
func FuzzBinding(f *testing.F) {
	f.Add("*.API.example.com.", "get", "/v1/*", "X-Api-Key")
	f.Add("a.test", "POST", "/a b/%7e", "Authorization")
	f.Add("*.co.uk", "*", "/a/../b", "Host")
	f.Fuzz(func(t *testing.T, host, method, path, header string) {
		binding := &coppicev1.Binding{Host: host, Methods: []string{method}, Paths: []string{path}, Position: &coppicev1.Binding_Header{Header: header}}
		kept, err := normalise(&coppicev1.Secret{Name: "T", Bindings: []*coppicev1.Binding{binding}})
		if err != nil || len(host) > 253 || len(path) > 1000 {
			return
		}
		name := strings.TrimPrefix(kept.GetBindings()[0].GetHost(), "*.")
		require.True(t, policy.IsDNSName(name) && name == policy.CanonicalHost(name), name)
		again, err := normalise(kept)
		require.NoError(t, err)
		require.True(t, proto.Equal(kept, again), "%v is not %v", kept, again)
	})
}

func FuzzSeed(f *testing.F) {
	f.Add("jbsw y3dp ehpk 3pxp\r\n")
	f.Add("JBSWY3DPEHPK3PXPAA======")
	f.Add("JBSWY3DPEHPK3PXPA")
	f.Fuzz(func(t *testing.T, value string) {
		if seed, err := normaliseSeed([]byte(value)); err == nil {
			_, err := totp.GenerateCode(string(seed), time.Unix(0, 0))
			require.NoError(t, err, "a seed that is kept makes codes")
		}
	})
}
