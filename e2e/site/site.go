// Package site stands in for the internet in the tour and the benchmarks: it is one
// HTTPS server on loopback, and the options of a stack that can reach nothing else.
package site

import (
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"time"

	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/certs"
)

// Site is a running server.
type Site struct {
	// Name is what its certificate is for, and Address where it really listens.
	Name, Address string
	// CAFile holds the certificate, which is self-signed.
	CAFile string

	server *http.Server
	// resolver never answers. It keeps the gateway from asking the machine's.
	resolver net.PacketConn
}

// Serve serves a handler until Close, and keeps its certificate in dir.
func Serve(name, dir string, handler http.Handler) (*Site, error) {
	return ServeAt("127.0.0.1", name, dir, handler)
}

// ServeAt is Serve at another address of this machine, for gateways in other network namespaces.
func ServeAt(ip, name, dir string, handler http.Handler) (*Site, error) {
	s := &Site{Name: name, CAFile: filepath.Join(dir, name+".pem")}
	certificate, err := s.certify()
	if err != nil {
		return nil, err
	}
	listener, err := tls.Listen("tcp", net.JoinHostPort(ip, "0"), &tls.Config{Certificates: []tls.Certificate{certificate}})
	if err != nil {
		return nil, err
	}
	if s.resolver, err = net.ListenPacket("udp", net.JoinHostPort(ip, "0")); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	s.Address = listener.Addr().String()
	s.server = &http.Server{Handler: handler, ErrorLog: log.New(io.Discard, "", 0)}
	go func() { _ = s.server.Serve(listener) }()
	return s, nil
}

func (s *Site) certify() (tls.Certificate, error) {
	pair, err := certs.SelfSign(&x509.Certificate{
		Subject: pkix.Name{CommonName: s.Name}, DNSNames: []string{s.Name}, IsCA: true, BasicConstraintsValid: true,
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(24 * time.Hour),
	})
	if err != nil {
		return tls.Certificate{}, err
	}
	if err := os.WriteFile(s.CAFile, pair.Cert, 0o644); err != nil {
		return tls.Certificate{}, err
	}
	return pair.TLS()
}

// Connect makes the site all that a stack's gateway can reach by name, from its next Up.
func (s *Site) Connect(options *stack.Options) {
	options.Flags = append(options.Flags, "--egress-resolve", s.Name+":443="+s.Address, "--egress-ca", s.CAFile)
	if options.Settings == nil {
		options.Settings = map[string]any{}
	}
	options.Settings["gateway.resolver"] = s.Resolver()
}

// Resolver is the address of a name server that never answers.
func (s *Site) Resolver() string { return s.resolver.LocalAddr().String() }

// Close stops the server.
func (s *Site) Close() error { return errors.Join(s.server.Close(), s.resolver.Close()) }
