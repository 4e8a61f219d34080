package mtls

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"time"

	"github.com/google/renameio/v2"

	"github.com/coppice/coppice/internal/certs"
	"github.com/coppice/coppice/internal/rpc"
)

const (
	// Backdating is how long before its issue a certificate becomes valid, for hosts whose
	// clocks are behind.
	Backdating = time.Hour

	renewTimeout = 30 * time.Second
	// The wait between checks is capped, because a timer may stop while the host is asleep.
	minRenewWait, maxRenewWait = time.Second, time.Minute
)

// Issuer signs a public key. It returns the new certificate followed by the authority's, in PEM.
type Issuer func(ctx context.Context, publicKey []byte) (chain []byte, err error)

// Certificate is a service's certificate and private key. They are stored in one file,
// together with the authority's certificate.
type Certificate struct {
	path      string
	authority *x509.Certificate
	current   atomic.Pointer[tls.Certificate]
}

// Load reads a file that Obtain or Join produced.
func Load(path string) (*Certificate, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("fleet.identity_file: %w", err)
	}
	pair, authority, err := parse(text)
	if err != nil {
		return nil, fmt.Errorf("fleet.identity_file: %s: %w", path, err)
	}
	c := &Certificate{path: path, authority: authority}
	c.current.Store(pair)
	return c, nil
}

// Obtain generates a key, has issue sign it, and writes the result to path.
func Obtain(ctx context.Context, path string, issue Issuer) (*Certificate, error) {
	private, public, err := newKey()
	if err != nil {
		return nil, err
	}
	chain, err := issue(ctx, public)
	if err != nil {
		return nil, err
	}
	text := slices.Concat(chain, private)
	if _, _, err := parse(text); err != nil {
		return nil, err
	}
	if err := renameio.WriteFile(path, text, 0o600, renameio.WithTempDir(filepath.Dir(path))); err != nil {
		return nil, err
	}
	return Load(path)
}

// Identity returns the service that the certificate was issued to.
func (c *Certificate) Identity() Identity { return identityIn(c.current.Load().Leaf) }

// Expiry returns when the certificate expires, unless it is renewed first.
func (c *Certificate) Expiry() time.Time { return c.current.Load().Leaf.NotAfter }

// KeepFresh renews the certificate until ctx ends. It renews after a tenth of the lifetime,
// so that a host can be switched off for the other nine tenths and still come back.
func (c *Certificate) KeepFresh(ctx context.Context, issue Issuer) {
	for wait := time.Duration(0); rpc.Sleep(ctx, wait) == nil; {
		leaf := c.current.Load().Leaf
		issued := leaf.NotBefore.Add(Backdating)
		period := leaf.NotAfter.Sub(issued) / 10
		if time.Since(issued) >= period {
			c.renew(ctx, issue)
		}
		wait = min(max(period/10, minRenewWait), maxRenewWait)
	}
}

func (c *Certificate) renew(ctx context.Context, issue Issuer) {
	call, cancel := context.WithTimeout(ctx, renewTimeout)
	defer cancel()
	if next, err := Obtain(call, c.path, issue); err == nil {
		c.current.Store(next.current.Load())
	} else if ctx.Err() == nil {
		slog.Warn("could not renew the certificate yet", "expires", c.Expiry(), "error", err)
	}
}

func parse(text []byte) (*tls.Certificate, *x509.Certificate, error) {
	pair, err := tls.X509KeyPair(text, text)
	if err != nil {
		return nil, nil, err
	}
	if len(pair.Certificate) != 2 {
		return nil, nil, errors.New("the file must hold a certificate, its authority's certificate and a private key")
	}
	authority, err := x509.ParseCertificate(pair.Certificate[1])
	return &pair, authority, err
}

// newKey returns a private key in PEM, and its public key in PKIX form.
func newKey() (private, public []byte, err error) {
	key, private, err := certs.NewKey()
	if err != nil {
		return nil, nil, err
	}
	public, err = x509.MarshalPKIXPublicKey(key.Public())
	return private, public, err
}
