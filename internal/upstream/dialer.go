// Package upstream connects to the hosts that policies allow, and refuses non-public addresses.
package upstream

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/policy"
)

const (
	// GuardRule is the rule name of a denial caused by ErrAddressBlocked.
	GuardRule = "address-guard"

	dialTimeout = 30 * time.Second
)

// Dialer resolves names and connects to them, subject to the address guard.
type Dialer struct {
	// Roots are the authorities that upstream hosts are verified against.
	Roots *x509.CertPool

	guarded net.Dialer
	fixed   map[string]netip.AddrPort // By NAME:PORT.
}

// NewDialer validates settings and returns a Dialer for them.
func NewDialer(settings config.Gateway) (*Dialer, error) {
	var g guard
	for _, text := range settings.AllowNetworks {
		network, ok := policy.ParseNetwork(text)
		if !ok {
			return nil, fmt.Errorf("gateway.allow_networks: %q is not a CIDR such as 10.1.0.0/16", text)
		}
		g.listed = append(g.listed, network)
	}
	d := &Dialer{fixed: map[string]netip.AddrPort{}, guarded: net.Dialer{
		Timeout: dialTimeout,
		Control: func(_, address string, _ syscall.RawConn) error { return g.check(address) },
	}}
	for _, entry := range settings.Resolve {
		from, to, _ := strings.Cut(entry, "=")
		name, portText, _ := strings.Cut(from, ":")
		port, portErr := strconv.ParseUint(portText, 10, 16)
		address, addressErr := netip.ParseAddrPort(to)
		if !policy.IsDNSName(name) || portErr != nil || addressErr != nil {
			return nil, fmt.Errorf("gateway.resolve: %q is not NAME:PORT=IP:PORT", entry)
		}
		d.fixed[fmt.Sprint(policy.CanonicalHost(name), ":", port)] = address
	}
	if settings.Resolver != "" {
		if _, err := netip.ParseAddrPort(settings.Resolver); err != nil {
			return nil, fmt.Errorf("gateway.resolver: %q is not IP:PORT", settings.Resolver)
		}
		d.guarded.Resolver = &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, network, settings.Resolver)
		}}
	}
	var err error
	d.Roots, err = loadRoots(settings.CAFiles)
	return d, err
}

func loadRoots(paths []string) (*x509.CertPool, error) {
	if len(paths) == 0 {
		return nil, nil // Use the system's roots, which are loaded on first use.
	}
	roots, err := x509.SystemCertPool()
	if err != nil {
		return nil, fmt.Errorf("read the system's certificate authorities: %w", err)
	}
	for _, path := range paths {
		text, err := os.ReadFile(path)
		if err != nil {
			return nil, fmt.Errorf("gateway.ca_files: %w", err)
		}
		if !roots.AppendCertsFromPEM([]byte(strings.TrimPrefix(string(text), "\ufeff"))) {
			return nil, fmt.Errorf("gateway.ca_files: %s holds no PEM certificate", path)
		}
	}
	return roots, nil
}

// Dial connects to HOST:PORT, where the host is canonical.
func (d *Dialer) Dial(ctx context.Context, hostPort string) (*net.TCPConn, error) {
	dialer := &d.guarded
	if address, ok := d.fixed[hostPort]; ok {
		dialer, hostPort = &net.Dialer{Timeout: dialTimeout}, address.String()
	} else if host, port, _ := strings.Cut(hostPort, ":"); policy.IsDNSName(host) {
		// The final dot stops the resolver from appending this machine's search domains.
		hostPort = host + ".:" + port
	}
	conn, err := dialer.DialContext(ctx, "tcp", hostPort)
	if err != nil {
		return nil, err
	}
	return conn.(*net.TCPConn), nil
}

// DialContext is Dial for an http.Transport, which does not canonicalise the host.
func (d *Dialer) DialContext(ctx context.Context, _, hostPort string) (net.Conn, error) {
	host, port, err := net.SplitHostPort(hostPort)
	if err != nil {
		return nil, err
	}
	conn, err := d.Dial(ctx, net.JoinHostPort(policy.CanonicalHost(host), port))
	if err != nil {
		return nil, err
	}
	return conn, nil
}

// DescribeError says why a host could not be reached. It never quotes err, which may contain a URL
// or a response, and therefore a secret.
func DescribeError(err error) string {
	var timeout net.Error
	var lookup *net.DNSError
	switch {
	case errors.Is(err, ErrAddressBlocked):
		return ErrAddressBlocked.Error()
	case errors.As(err, &lookup) && lookup.IsNotFound:
		return "there is no such host"
	case lookup != nil:
		return "its name could not be looked up"
	case errors.As(err, new(x509.UnknownAuthorityError)):
		return "its certificate is from an unknown authority, which the operator can add to gateway.ca_files"
	case errors.As(err, new(*tls.CertificateVerificationError)):
		return "its certificate has expired or is not valid for its name"
	case errors.As(err, new(tls.RecordHeaderError)):
		return "it does not speak TLS on this port"
	case errors.Is(err, syscall.ECONNREFUSED):
		return "it refused the connection"
	case errors.Is(err, syscall.ENETUNREACH), errors.Is(err, syscall.EHOSTUNREACH):
		return "there is no route to it"
	case errors.As(err, &timeout) && timeout.Timeout():
		return "it did not answer in time"
	}
	return "the connection broke, or the answer was malformed"
}
