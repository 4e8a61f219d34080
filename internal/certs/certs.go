// Package certs issues all of Coppice's X.509 certificates. The caller's template chooses the
// subject, usage and validity. This package generates the keys (ECDSA P-256), signs, and
// encodes the result as PEM.
package certs

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
)

// Pair is a certificate and its private key, in PEM.
type Pair struct {
	Cert, Key []byte
}

// TLS parses the pair, and checks that the key belongs to the certificate.
func (p Pair) TLS() (tls.Certificate, error) { return tls.X509KeyPair(p.Cert, p.Key) }

// NewKey generates a private key, and also returns it in PEM.
func NewKey() (crypto.Signer, []byte, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, nil, err
	}
	der, err := x509.MarshalPKCS8PrivateKey(key)
	return key, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}), err
}

// ServerTemplate returns the template of a TLS server certificate for host names and IP
// addresses. The caller sets the validity.
func ServerTemplate(subject pkix.Name, hosts ...string) *x509.Certificate {
	template := &x509.Certificate{
		Subject:     subject,
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	for _, host := range hosts {
		if ip := net.ParseIP(host); ip != nil {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else {
			template.DNSNames = append(template.DNSNames, host)
		}
	}
	return template
}

// SelfSign generates a key and a certificate that is signed with it, such as a new authority's.
func SelfSign(template *x509.Certificate) (Pair, error) {
	key, keyPEM, err := NewKey()
	if err != nil {
		return Pair{}, err
	}
	cert, err := (&Authority{cert: template, key: key}).Sign(template, key.Public())
	return Pair{Cert: cert, Key: keyPEM}, err
}

// Authority is a certificate authority. It is safe for concurrent use.
type Authority struct {
	cert *x509.Certificate
	key  crypto.PrivateKey
}

// ParseAuthority loads an authority from its certificate and key.
func ParseAuthority(pair Pair) (*Authority, error) {
	parsed, err := pair.TLS()
	if err != nil {
		return nil, err
	}
	return &Authority{cert: parsed.Leaf, key: parsed.PrivateKey}, nil
}

// Issue generates a key and a certificate for it.
func (a *Authority) Issue(template *x509.Certificate) (Pair, error) {
	key, keyPEM, err := NewKey()
	if err != nil {
		return Pair{}, err
	}
	cert, err := a.Sign(template, key.Public())
	return Pair{Cert: cert, Key: keyPEM}, err
}

// Sign returns a certificate, in PEM, for a key that somebody else holds.
func (a *Authority) Sign(template *x509.Certificate, key crypto.PublicKey) ([]byte, error) {
	der, err := x509.CreateCertificate(rand.Reader, template, a.cert, key, a.key)
	if err != nil {
		return nil, err
	}
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}), nil
}
