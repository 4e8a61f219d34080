// Package client is Coppice's Go client.
//
// A Client holds the generated gRPC clients of the public API, and methods for
// what takes more than one call: lists, commands, transfers, ports and events. Errors
// from the server are gRPC statuses, so status.Code tells them apart.
package client

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/local"
	"google.golang.org/grpc/experimental"

	"github.com/coppice/coppice/internal/discovery"
	"github.com/coppice/coppice/internal/payload"
	"github.com/coppice/coppice/internal/textfile"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	// streamWindow is fixed, because a guest keeps only a limited amount of output that it has
	// already sent. Everything in flight must fit in that, or a reconnect would lose output.
	streamWindow = 1 << 20
	// connWindow is large so that stalled streams do not hold up the others.
	connWindow = 1 << 30
	// socketBuffer lets one system call move much of a transfer's chunk.
	socketBuffer = 513 << 10
	// maxResponse leaves room for a page of records with large environments.
	maxResponse = 256 << 20

	connectTimeout = 5 * time.Second
)

// pooled is for the calls that carry a stream's data.
var pooled = grpc.ForceCodecV2(payload.Codec{})

// Client talks to one Coppice deployment. It is safe for concurrent use.
//
// Unary calls on the service clients get a request id if they have none, and are
// retried after UNAVAILABLE. Streams on the service clients are plain gRPC streams.
// The methods of Client resume their streams after an outage.
type Client struct {
	Sessions   coppicev1.SessionServiceClient
	Snapshots  coppicev1.SnapshotServiceClient
	Processes  coppicev1.ProcessServiceClient
	Files      coppicev1.FileServiceClient
	Ports      coppicev1.PortServiceClient
	Templates  coppicev1.TemplateServiceClient
	Policies   coppicev1.PolicyServiceClient
	Approvals  coppicev1.ApprovalServiceClient
	Events     coppicev1.EventServiceClient
	Nodes      coppicev1.NodeServiceClient
	Secrets    coppicev1.SecretServiceClient
	Audit      coppicev1.AuditServiceClient
	Vault      coppicev1.VaultServiceClient
	Encryption coppicev1.EncryptionServiceClient
	Storage    coppicev1.StorageServiceClient

	Organisations coppicev1.OrganisationServiceClient
	Team          coppicev1.TeamServiceClient
	Keys          coppicev1.KeyServiceClient
	Usage         coppicev1.UsageServiceClient

	config  Config
	conn    *grpc.ClientConn
	reached atomic.Bool
}

// New returns a client, which connects on first use. Use the options to observe
// its calls, for example with chained interceptors.
func New(config Config, options ...grpc.DialOption) (*Client, error) {
	schedulers, loopback, err := resolve(config.Addr)
	if err != nil {
		return nil, err
	}
	transport, err := transportFor(config.CAFile, loopback)
	if err != nil {
		return nil, err
	}
	if config.APIKey == "" {
		return nil, fmt.Errorf("no API key for %s: set %s, or Config.APIKey", config.Addr, envAPIKey)
	}
	if strings.ContainsFunc(config.APIKey, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return nil, errors.New("the API key has a space or a character that is not ASCII: copy it again")
	}
	c := &Client{config: config}
	c.conn, err = grpc.NewClient(schedulers.Scheme()+":///", append(slices.Clip(options),
		grpc.WithResolvers(schedulers),
		grpc.WithTransportCredentials(transport),
		grpc.WithPerRPCCredentials(bearer{key: config.APIKey, used: &c.reached}),
		grpc.WithUnaryInterceptor(c.retryUnary),
		grpc.WithStatsHandler(metadataListener{}),
		grpc.WithStaticStreamWindowSize(streamWindow),
		grpc.WithStaticConnWindowSize(connWindow),
		grpc.WithWriteBufferSize(socketBuffer),
		grpc.WithReadBufferSize(socketBuffer),
		experimental.WithBufferPool(payload.Pool),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxResponse)),
		// Go's dialer sends TCP keepalives after seconds. gRPC's default waits for hours.
		grpc.WithContextDialer(func(ctx context.Context, addr string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "tcp", addr)
		}),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: firstDelay, Multiplier: 1.6, Jitter: 0.2, MaxDelay: maxDelay},
			MinConnectTimeout: connectTimeout,
		}),
	)...)
	if err != nil {
		return nil, err
	}
	c.Organisations = coppicev1.NewOrganisationServiceClient(c.conn)
	c.Usage = coppicev1.NewUsageServiceClient(c.conn)
	c.Team = coppicev1.NewTeamServiceClient(c.conn)
	c.Keys = coppicev1.NewKeyServiceClient(c.conn)
	c.Sessions = coppicev1.NewSessionServiceClient(c.conn)
	c.Snapshots = coppicev1.NewSnapshotServiceClient(c.conn)
	c.Processes = coppicev1.NewProcessServiceClient(c.conn)
	c.Files = coppicev1.NewFileServiceClient(c.conn)
	c.Ports = coppicev1.NewPortServiceClient(c.conn)
	c.Templates = coppicev1.NewTemplateServiceClient(c.conn)
	c.Policies = coppicev1.NewPolicyServiceClient(c.conn)
	c.Approvals = coppicev1.NewApprovalServiceClient(c.conn)
	c.Events = coppicev1.NewEventServiceClient(c.conn)
	c.Nodes = coppicev1.NewNodeServiceClient(c.conn)
	c.Secrets = coppicev1.NewSecretServiceClient(c.conn)
	c.Audit = coppicev1.NewAuditServiceClient(c.conn)
	c.Vault = coppicev1.NewVaultServiceClient(c.conn)
	c.Encryption = coppicev1.NewEncryptionServiceClient(c.conn)
	c.Storage = coppicev1.NewStorageServiceClient(c.conn)
	return c, nil
}

// Close ends the connection and every call on it. Sessions and their processes
// are not affected.
func (c *Client) Close() error {
	return c.conn.Close()
}

// Conn is the connection that the service clients use, for calls by a method's name.
func (c *Client) Conn() grpc.ClientConnInterface { return c.conn }

// resolve reads a list of addresses, of which gRPC uses the first that answers, and
// reports whether all are on loopback.
func resolve(list string) (schedulers discovery.Resolver, loopback bool, _ error) {
	schedulers, loopback = discovery.Resolver{FollowFiles: true, VerifyHosts: true}, true
	for address := range strings.SplitSeq(list, ",") {
		address = strings.TrimSpace(address)
		schedulers.Entries = append(schedulers.Entries, address)
		if _, is := discovery.File(address); is {
			loopback = false
			continue
		}
		host, port, err := net.SplitHostPort(address)
		if err != nil || host == "" || port == "" || strings.Contains(address, "/") {
			return schedulers, false, fmt.Errorf("%q is not an address of Coppice: use HOST:PORT", address)
		}
		ip, _ := netip.ParseAddr(host)
		loopback = loopback && (ip.IsLoopback() || host == "localhost")
	}
	return schedulers, loopback, nil
}

func transportFor(caFile string, loopback bool) (credentials.TransportCredentials, error) {
	if caFile != "" {
		text, err := textfile.Read(caFile)
		if err != nil {
			return nil, fmt.Errorf("read the CA file: %w", err)
		}
		roots := x509.NewCertPool()
		if !roots.AppendCertsFromPEM(text) {
			return nil, fmt.Errorf("the CA file %s must hold PEM certificates", caFile)
		}
		return credentials.NewClientTLSFromCert(roots, ""), nil
	}
	if loopback {
		// These refuse a peer that is not on loopback, whatever the name resolved to.
		return local.NewCredentials(), nil
	}
	return credentials.NewTLS(nil), nil
}

// bearer puts the API key on every call. gRPC asks for it only once it has a
// connection, which is how the client knows that the server has been reached.
type bearer struct {
	key  string
	used *atomic.Bool
}

type apiKey struct{}

// WithAPIKey returns a context whose calls use key instead of the client's, as a proxy
// needs. An empty key does not fall back to the client's.
func WithAPIKey(ctx context.Context, key string) context.Context {
	return context.WithValue(ctx, apiKey{}, strings.Map(func(r rune) rune {
		if r <= ' ' || r > '~' {
			return '?' // Otherwise gRPC would refuse the call, and not the server with a clear error.
		}
		return r
	}, key))
}

func (b bearer) GetRequestMetadata(ctx context.Context, _ ...string) (map[string]string, error) {
	b.used.Store(true)
	if key, ok := ctx.Value(apiKey{}).(string); ok {
		b.key = key
	}
	return map[string]string{"authorization": "Bearer " + b.key}, nil
}

// RequireTransportSecurity is false, because transportFor already requires TLS off loopback.
func (bearer) RequireTransportSecurity() bool { return false }
