package mtls

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/discovery"
	"github.com/coppice/coppice/internal/rpc"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
)

// ServeOptionalCertificate accepts callers with or without a certificate. The server must authorise
// each call itself, with Caller.
func (c *Certificate) ServeOptionalCertificate() grpc.ServerOption {
	settings := c.settings()
	settings.ClientAuth = tls.VerifyClientCertIfGiven
	return grpc.Creds(credentials.NewTLS(settings))
}

// ServeOnly accepts only callers whose certificate has the given role.
func (c *Certificate) ServeOnly(role Role) grpc.ServerOption {
	settings := c.settings()
	settings.ClientAuth = tls.RequireAndVerifyClientCert
	settings.VerifyConnection = func(state tls.ConnectionState) error {
		if caller := identityIn(state.PeerCertificates[0]); caller.Role != role {
			return fmt.Errorf("only a %s may call, not a %s", role, caller.Role)
		}
		return nil
	}
	return grpc.Creds(credentials.NewTLS(settings))
}

// Dial returns a connection to a service that may be at any of several addresses.
func (c *Certificate) Dial(callee Identity, addresses ...string) (*grpc.ClientConn, error) {
	return dial(c.settings(), callee, addresses)
}

func (c *Certificate) settings() *tls.Config {
	roots := x509.NewCertPool()
	roots.AddCert(c.authority)
	return &tls.Config{
		MinVersion: tls.VersionTLS13, RootCAs: roots, ClientCAs: roots,
		GetCertificate:       func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return c.current.Load(), nil },
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return c.current.Load(), nil },
	}
}

// dial balances calls round-robin, so that an address that stops answering fails only some
// of the calls until gRPC notices.
func dial(settings *tls.Config, callee Identity, addresses []string) (*grpc.ClientConn, error) {
	return rpc.Dial(discovery.Scheme+":///"+callee.ServerName(),
		grpc.WithResolvers(discovery.Resolver{Entries: addresses, FollowFiles: callee.Role == Scheduler}),
		grpc.WithDefaultServiceConfig(`{"loadBalancingConfig": [{"round_robin": {}}]}`),
		// TLS returns one record at a time, and each connection keeps its buffer.
		grpc.WithReadBufferSize(32<<10),
		grpc.WithTransportCredentials(credentials.NewTLS(settings)))
}

// ControlPlane is a service's connections to the scheduler and the credentials service.
type ControlPlane struct {
	Scheduler, Credentials *grpc.ClientConn
	// Certificate is nil on one machine, where the connections are Unix sockets.
	Certificate *Certificate
}

// Connect opens the connections. In a fleet both lead to the schedulers, which forward the
// calls that they allow, and the certificate is renewed until ctx ends.
func Connect(ctx context.Context, settings config.Config) (plane ControlPlane, err error) {
	if !settings.Fleet.Joined() {
		if plane.Scheduler, err = rpc.Dial(settings.Scheduler.FleetListen); err == nil {
			plane.Credentials, err = rpc.Dial(settings.Credentials.Listen)
		}
		return plane, err
	}
	if plane.Certificate, err = Load(settings.Fleet.IdentityFile); err != nil {
		return plane, err
	}
	if plane.Scheduler, err = plane.Certificate.Dial(Identity{Role: Scheduler}, settings.Fleet.Join...); err != nil {
		return plane, err
	}
	plane.Credentials = plane.Scheduler
	go plane.Certificate.KeepFresh(ctx, func(ctx context.Context, publicKey []byte) ([]byte, error) {
		renewed, err := nodev1.NewMemberServiceClient(plane.Scheduler).Renew(ctx, &nodev1.RenewRequest{PublicKey: publicKey}, grpc.WaitForReady(true))
		return renewed.GetChain(), err
	})
	return plane, nil
}
