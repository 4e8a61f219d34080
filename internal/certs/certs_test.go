package certs_test

import (
	"crypto/x509"
	"crypto/x509/pkix"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/certs"
)

func newAuthority(t *testing.T) certs.Pair {
	pair, err := certs.SelfSign(&x509.Certificate{
		Subject: pkix.Name{CommonName: "authority"}, NotAfter: time.Now().Add(time.Hour),
		KeyUsage: x509.KeyUsageCertSign, IsCA: true, BasicConstraintsValid: true,
	})
	require.NoError(t, err)
	return pair
}

func TestCertificatesAreValidOnlyForTheirHostsAndAuthority(t *testing.T) {
	root := newAuthority(t)
	authority, err := certs.ParseAuthority(root)
	require.NoError(t, err)
	template := certs.ServerTemplate(pkix.Name{CommonName: "server"}, "a.test", "192.0.2.1", "::1")
	template.NotAfter = time.Now().Add(time.Hour)

	issued, err := authority.Issue(template)
	require.NoError(t, err)
	key, keyPEM, err := certs.NewKey()
	require.NoError(t, err)
	signed, err := authority.Sign(template, key.Public())
	require.NoError(t, err)

	for _, pair := range []certs.Pair{issued, {Cert: signed, Key: keyPEM}} {
		parsed, err := pair.TLS()
		require.NoError(t, err)
		verify := func(host string, trusted certs.Pair) error {
			roots := x509.NewCertPool()
			require.True(t, roots.AppendCertsFromPEM(trusted.Cert))
			_, err := parsed.Leaf.Verify(x509.VerifyOptions{DNSName: host, Roots: roots})
			return err
		}
		for _, host := range []string{"a.test", "192.0.2.1", "::1"} {
			require.NoError(t, verify(host, root), host)
		}
		require.ErrorAs(t, verify("b.test", root), new(x509.HostnameError))
		require.ErrorAs(t, verify("a.test", newAuthority(t)), new(x509.UnknownAuthorityError))
	}
}

func TestAnAuthorityNeedsItsOwnKey(t *testing.T) {
	_, err := certs.ParseAuthority(certs.Pair{Cert: newAuthority(t).Cert, Key: newAuthority(t).Key})
	require.ErrorContains(t, err, "does not match")
}
