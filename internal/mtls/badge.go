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
	// Backdating allows for hosts whose clocks are behind.
	Backdating = time.Hour

	renewTimeout = 30 * time.Second
	// A timer may not count the time that its host sleeps.
	minRenewWait, maxRenewWait = time.Second, time.Minute
)

// Issuer certifies a public key, and returns the certificate and the authority's in PEM.
type Issuer func(ctx context.Context, publicKey []byte) (chain []byte, err error)

// Badge is a service's key and certificate, kept in one file with the authority's.
type Badge struct {
	path      string
	authority *x509.Certificate
	current   atomic.Pointer[tls.Certificate]
}

// Load reads a badge.
func Load(path string) (*Badge, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("fleet.identity_file: %w", err)
	}
	pair, authority, err := parse(text)
	if err != nil {
		return nil, fmt.Errorf("fleet.identity_file: %s: %w", path, err)
	}
	b := &Badge{path: path, authority: authority}
	b.current.Store(pair)
	return b, nil
}

// Obtain has a new key certified, and writes the badge to path.
func Obtain(ctx context.Context, path string, issue Issuer) (*Badge, error) {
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

// Identity is whom the badge names.
func (b *Badge) Identity() Identity { return identityIn(b.current.Load().Leaf) }

// Expiry is when the badge ends, unless it is renewed.
func (b *Badge) Expiry() time.Time { return b.current.Load().Leaf.NotAfter }

// KeepFresh renews the badge until ctx ends. It does so early, after a tenth of its
// life, so that a host can be off for the rest.
func (b *Badge) KeepFresh(ctx context.Context, issue Issuer) {
	for wait := time.Duration(0); rpc.Sleep(ctx, wait) == nil; {
		leaf := b.current.Load().Leaf
		issued := leaf.NotBefore.Add(Backdating)
		period := leaf.NotAfter.Sub(issued) / 10
		if time.Since(issued) >= period {
			b.renew(ctx, issue)
		}
		wait = min(max(period/10, minRenewWait), maxRenewWait)
	}
}

func (b *Badge) renew(ctx context.Context, issue Issuer) {
	call, cancel := context.WithTimeout(ctx, renewTimeout)
	defer cancel()
	if next, err := Obtain(call, b.path, issue); err == nil {
		b.current.Store(next.current.Load())
	} else if ctx.Err() == nil {
		slog.Warn("could not renew the certificate yet", "expires", b.Expiry(), "error", err)
	}
}

func parse(text []byte) (*tls.Certificate, *x509.Certificate, error) {
	pair, err := tls.X509KeyPair(text, text)
	if err != nil {
		return nil, nil, err
	}
	if len(pair.Certificate) != 2 {
		return nil, nil, errors.New("it must hold a certificate, its authority's and its key")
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
