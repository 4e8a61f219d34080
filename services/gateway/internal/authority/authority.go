// Package authority issues the TLS certificates that the gateway presents to guests.
package authority

import (
	"context"
	"crypto/tls"
	"crypto/x509/pkix"
	"fmt"
	"sync/atomic"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"google.golang.org/grpc"

	"github.com/coppice/coppice/internal/certs"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
)

const (
	maxCached = 4096
	// A certificate is good from a day before it is made to a week after, and is
	// shown for a day.
	day      = 24 * time.Hour
	lifetime = 7 * day

	fetchTimeout = 10 * time.Second
)

// Authority signs with the deployment's key, which it fetches on first use.
type Authority struct {
	client credentialsv1.GrantServiceClient
	root   atomic.Pointer[certs.Authority]
	leaves *lru.Cache[string, *tls.Certificate]
}

// New returns an authority.
func New(client credentialsv1.GrantServiceClient) *Authority {
	leaves, _ := lru.New[string, *tls.Certificate](maxCached) // Fails only for a size of zero.
	return &Authority{client: client, leaves: leaves}
}

// Certificate returns a certificate for a host name or an IP address.
func (a *Authority) Certificate(ctx context.Context, host string) (*tls.Certificate, error) {
	if leaf, ok := a.leaves.Get(host); ok && time.Until(leaf.Leaf.NotAfter) > lifetime-day {
		return leaf, nil
	}
	root, err := a.fetchRoot(ctx)
	if err != nil {
		return nil, fmt.Errorf("get the certificate authority: %w", err)
	}
	leaf, err := sign(root, host)
	if err != nil {
		return nil, fmt.Errorf("sign a certificate: %w", err)
	}
	a.leaves.Add(host, leaf)
	return leaf, nil
}

func (a *Authority) fetchRoot(ctx context.Context) (*certs.Authority, error) {
	if root := a.root.Load(); root != nil {
		return root, nil
	}
	ctx, cancel := context.WithTimeout(ctx, fetchTimeout)
	defer cancel()
	answer, err := a.client.GetAuthority(ctx, &credentialsv1.GetAuthorityRequest{WithKey: true}, grpc.WaitForReady(true))
	if err != nil {
		return nil, err
	}
	root, err := certs.ParseAuthority(certs.Pair{Cert: answer.GetCertificatePem(), Key: answer.GetKeyPem()})
	if err != nil {
		return nil, err
	}
	a.root.Store(root)
	return root, nil
}

func sign(root *certs.Authority, host string) (*tls.Certificate, error) {
	// The host is not the common name, which has room for only 64 bytes.
	template := certs.ServerTemplate(pkix.Name{Organization: []string{"Coppice gateway"}}, host)
	now := time.Now()
	template.NotBefore, template.NotAfter, template.BasicConstraintsValid = now.Add(-day), now.Add(lifetime), true
	pair, err := root.Issue(template)
	if err != nil {
		return nil, err
	}
	leaf, err := pair.TLS()
	return &leaf, err
}
