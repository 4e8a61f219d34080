//go:build long

package envd

import (
	"crypto/sha256"
	"encoding/base64"
	"net/http"
	"net/url"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// A signed URL is valid only for reading the signed path, as the signed user, until the signed
// time.
func FuzzSignedURL(f *testing.F) {
	const expiry = "99999999999"
	signed := func(expiry string) string {
		sum := sha256.Sum256([]byte("/a:read:ann:token:" + expiry))
		return "path=/a&username=ann&signature_expiration=" + expiry + "&signature=v1_" + url.QueryEscape(base64.RawStdEncoding.EncodeToString(sum[:]))
	}
	f.Add(signed(expiry), false)
	f.Add(signed(expiry), true)
	f.Add(signed("1"), false)
	f.Add("path=/b&"+signed(expiry), false)
	// The cache is newer than any request, so the server never refreshes it.
	s := &Server{tokens: tokenCache{tokens: map[tokenOwner]string{{"one", "key"}: "token"}, listed: time.Now().AddDate(1, 0, 0)}}
	want, err := url.ParseQuery(signed(expiry))
	require.NoError(f, err)

	f.Fuzz(func(t *testing.T, query string, write bool) {
		r := &http.Request{Method: http.MethodGet, URL: &url.URL{RawQuery: query}}
		if write {
			r.Method = http.MethodPost
		}
		good := !write
		for name := range want {
			good = good && r.URL.Query().Get(name) == want.Get(name)
		}
		owner, err := s.verifySignature(r, "")
		require.Equal(t, good, err == nil, "%v", err)
		require.Equal(t, good, owner == tokenOwner{"one", "key"})
	})
}
