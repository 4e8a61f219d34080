package hostsetup

import (
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/coppice/coppice/cmd/coppice/internal/stack"
	"github.com/coppice/coppice/internal/certs"
	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/textfile"
)

// APICertificate returns the API's certificate, and the certificate that clients should trust.
// Unless files names one, it is issued by the stack's own authority: for host, this machine's
// names and addresses, and the hosts in the comma-separated addressLists.
func APICertificate(s *stack.Stack, files config.TLS, host string, addressLists ...string) (pair certs.Pair, trusted []byte, err error) {
	if files.CertFile != "" {
		if pair, err = readPair(files.CertFile, files.KeyFile); err != nil {
			return pair, nil, fmt.Errorf("scheduler.tls: %w", err)
		}
		return pair, pair.Cert, nil
	}
	authority, err := ensureAuthority(s)
	if err != nil {
		return pair, nil, err
	}
	hosts := []string{host, "localhost"}
	for address := range strings.SplitSeq(strings.Join(addressLists, ","), ",") {
		if name, _, _ := net.SplitHostPort(strings.TrimSpace(address)); name != "" && name != "file" {
			hosts = append(hosts, name)
		}
	}
	if name, err := os.Hostname(); err == nil {
		hosts = append(hosts, name)
	}
	addresses, err := net.InterfaceAddrs()
	if err != nil {
		return pair, nil, err
	}
	for _, address := range addresses {
		ip, _, _ := strings.Cut(address.String(), "/")
		hosts = append(hosts, ip)
	}
	slices.Sort(hosts)
	pair, err = issueAPICertificate(authority, slices.Compact(hosts))
	return pair, authority.Cert, err
}

// ensureAuthority creates the authority only once, so that clients' copies of ca.pem stay valid.
func ensureAuthority(s *stack.Stack) (certs.Pair, error) {
	certFile, keyFile := s.DataPath("ca.pem"), s.DataPath("ca.key")
	pair, err := readPair(certFile, keyFile)
	if !errors.Is(err, fs.ErrNotExist) {
		return pair, err
	}
	if pair, err = newAuthority(); err != nil {
		return pair, err
	}
	if err := stack.WriteFile(keyFile, pair.Key, stack.Owner{Mode: 0o600}); err != nil {
		return pair, err
	}
	return pair, stack.WriteFile(certFile, pair.Cert, stack.Owner{Mode: 0o644})
}

func newAuthority() (certs.Pair, error) {
	return certs.SelfSign(withValidity(&x509.Certificate{
		Subject:               pkix.Name{CommonName: "Coppice CA"},
		KeyUsage:              x509.KeyUsageCertSign,
		IsCA:                  true,
		BasicConstraintsValid: true,
		MaxPathLenZero:        true,
	}))
}

func issueAPICertificate(ca certs.Pair, hosts []string) (certs.Pair, error) {
	authority, err := certs.ParseAuthority(ca)
	if err != nil {
		return certs.Pair{}, err
	}
	return authority.Issue(withValidity(certs.ServerTemplate(pkix.Name{CommonName: "Coppice API"}, hosts...)))
}

// withValidity starts a day early, for clients whose clocks are behind. It ends after ten
// years, because nothing renews these certificates while the stack runs.
func withValidity(template *x509.Certificate) *x509.Certificate {
	template.NotBefore, template.NotAfter = time.Now().Add(-24*time.Hour), time.Now().AddDate(10, 0, 0)
	return template
}

func readPair(certFile, keyFile string) (pair certs.Pair, err error) {
	if pair.Cert, err = textfile.Read(certFile); err == nil {
		pair.Key, err = textfile.Read(keyFile)
	}
	return pair, err
}

// certifiedName returns host if the certificate is valid for it, and otherwise a name that it is
// valid for.
func certifiedName(pair certs.Pair, host string) (string, error) {
	parsed, err := pair.TLS()
	if err != nil {
		return "", err
	}
	names := append([]string{host}, parsed.Leaf.DNSNames...)
	for _, ip := range parsed.Leaf.IPAddresses {
		names = append(names, ip.String())
	}
	roots := x509.NewCertPool()
	roots.AddCert(parsed.Leaf)
	for _, name := range slices.DeleteFunc(names, func(name string) bool { return strings.Contains(name, "*") }) {
		if _, err = parsed.Leaf.Verify(x509.VerifyOptions{DNSName: name, Roots: roots}); err == nil {
			return name, nil
		}
	}
	return "", fmt.Errorf("%w: pass --listen with a name that a valid certificate has", err)
}

// onlyCertificates drops everything else from a PEM file, such as a private key.
func onlyCertificates(text []byte) (certificates []byte) {
	for block, rest := pem.Decode(textfile.Decode(text)); block != nil; block, rest = pem.Decode(rest) {
		if block.Type == "CERTIFICATE" {
			certificates = append(certificates, pem.EncodeToMemory(block)...)
		}
	}
	return certificates
}
