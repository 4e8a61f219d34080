package stack

import (
	"cmp"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/coppice/coppice/internal/certs"
	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/textfile"
)

// grantAccess gives the scheduler and the edge their keys and certificates, and writes client.env.
func (s *stack) grantAccess(whole *config.Config, ids identity) error {
	conf := &whole.Scheduler
	forScheduler := owner{0, ids.group(scheduler), 0o640}
	conf.BootstrapKeyFile, conf.PlatformKeyFile = s.private(scheduler, "api.key"), s.private(scheduler, "platform.key")
	if err := errors.Join(
		writeFile(conf.BootstrapKeyFile, []byte(ids.APIKey+"\n"), forScheduler),
		writeFile(conf.PlatformKeyFile, []byte(ids.PlatformKey+"\n"), forScheduler),
	); err != nil {
		return err
	}
	host, port, err := net.SplitHostPort(conf.Listen)
	if err != nil {
		return err
	}
	ip := net.ParseIP(host)
	secure := conf.TLS.CertFile != "" || (host != "localhost" && !ip.IsLoopback())
	if host == "" || ip.IsUnspecified() {
		host = "127.0.0.1"
	}

	env, edgeCAFile := "COPPICE_API_KEY="+ids.APIKey+"\n", whole.Edge.APICAFile
	if secure {
		pair, trusted, err := s.certificate(conf.TLS, host, s.apiAddress, whole.Edge.APIAddress)
		if err != nil {
			return err
		}
		if host, err = certifiedName(pair, host); err != nil {
			return fmt.Errorf("scheduler.tls: %w", err)
		}
		conf.TLS = config.TLS{CertFile: s.private(scheduler, "cert.pem"), KeyFile: s.private(scheduler, "key.pem")}
		// This path needs no quoting in a shell, which the data directory's may.
		caFile := s.runtime("ca.pem")
		whole.Edge.APICAFile = caFile
		env += "COPPICE_CA_FILE=" + caFile + "\n"
		if err := errors.Join(
			writeFile(conf.TLS.CertFile, pair.Cert, forScheduler),
			writeFile(conf.TLS.KeyFile, pair.Key, forScheduler),
			writeFile(caFile, trusted, owner{mode: 0o644}),
		); err != nil {
			return err
		}
	}
	whole.Edge.APIAddress = cmp.Or(whole.Edge.APIAddress, net.JoinHostPort(host, port))
	if edgeCAFile != "" {
		roots, err := os.ReadFile(edgeCAFile)
		if err != nil {
			return fmt.Errorf("edge.api_ca_file: %w", err)
		}
		whole.Edge.APICAFile = s.private(edge, "api-ca.pem")
		if err := writeFile(whole.Edge.APICAFile, onlyCertificates(roots), owner{0, ids.group(edge), 0o640}); err != nil {
			return err
		}
	}
	edgeEnv, err := s.grantEdge(&whole.Edge, ids)
	if err != nil {
		return err
	}
	// Without sudo these are zero, and the file is root's.
	user, _ := strconv.Atoi(os.Getenv("SUDO_UID"))
	group, _ := strconv.Atoi(os.Getenv("SUDO_GID"))
	env = "COPPICE_ADDR=" + cmp.Or(s.apiAddress, net.JoinHostPort(host, port)) + "\n" + env + edgeEnv
	return writeFile(s.data("client.env"), []byte(env), owner{user, group, 0o600})
}

// certificate returns the API's certificate, and what its clients should trust. One
// that it issues is good also for the hosts in others, which are lists of addresses.
func (s *stack) certificate(files config.TLS, host string, others ...string) (pair certs.Pair, trusted []byte, err error) {
	if files.CertFile != "" {
		if pair, err = readPair(files.CertFile, files.KeyFile); err != nil {
			return pair, nil, fmt.Errorf("scheduler.tls: %w", err)
		}
		return pair, pair.Cert, nil
	}
	authority, err := s.authority()
	if err != nil {
		return pair, nil, err
	}
	hosts := []string{host, "localhost"}
	for address := range strings.SplitSeq(strings.Join(others, ","), ",") {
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

// authority is made once, so that copies of ca.pem stay good.
func (s *stack) authority() (certs.Pair, error) {
	certFile, keyFile := s.data("ca.pem"), s.data("ca.key")
	pair, err := readPair(certFile, keyFile)
	if !errors.Is(err, fs.ErrNotExist) {
		return pair, err
	}
	if pair, err = newAuthority(); err != nil {
		return pair, err
	}
	if err := writeFile(keyFile, pair.Key, owner{mode: 0o600}); err != nil {
		return pair, err
	}
	return pair, writeFile(certFile, pair.Cert, owner{mode: 0o644})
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

// certifiedName returns host if the certificate is good for it, and else a name
// that it is good for.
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
