package main

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/metadata"

	"github.com/coppice/coppice/internal/apikey"
	"github.com/coppice/coppice/internal/guestnet"
	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/internal/sandboxnet"
	"github.com/coppice/coppice/internal/testbed"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	organisation = "default"
	timeout      = 30 * time.Second
	// apiAddress is in the test's network namespace.
	apiAddress = "127.0.0.1:7420"
)

// stack is the real gateway, credentials service and scheduler, in a network of the test's own.
type stack struct {
	*world
	gateway, credentials     *exec.Cmd
	toGateway, toCredentials *grpc.ClientConn
	auditLog                 coppicev1.AuditServiceClient
	apiKey                   string
	roots                    *x509.CertPool
}

func newStack(t testing.TB, settings ...string) *stack {
	s := &stack{world: newWorld(t), roots: x509.NewCertPool(), apiKey: apikey.New()}
	s.write("api.key", s.apiKey)
	s.write("config.yaml", fmt.Sprintf(`
redis: {url: %q}
credentials: {listen: "unix:%[2]s/credentials.sock", state_dir: %[2]q}
scheduler: {listen: "`+apiAddress+`", fleet_listen: "unix:%[2]s/fleet.sock", approval_listen: "unix:%[2]s/scheduler.sock",
  bootstrap_key_file: "%[2]s/api.key"}
snapshotter: {listen: "unix:%[2]s/absent.sock"}
gateway: {listen: "unix:%[2]s/gateway.sock", wire_listen: "unix:%[2]s/wire.sock",
  resolver: "127.0.0.1:53", ca_files: ["%[2]s/world.pem"], %s}
`, testbed.Redis(t), s.dir, strings.Join(settings, ", ")))
	s.write("resolv.conf", "nameserver "+guestnet.Gateway.Addr().String())
	s.write("nsswitch.conf", "hosts: dns")
	t.Cleanup(func() { t.Log(s.logs()) })
	s.credentials, s.toCredentials = s.start("credentials")
	s.start("scheduler")
	s.gateway, s.toGateway = s.start("gateway")
	s.auditLog = coppicev1.NewAuditServiceClient(s.dialAPI())

	authority, err := credentialsv1.NewGrantServiceClient(s.toCredentials).GetAuthority(t.Context(), &credentialsv1.GetAuthorityRequest{})
	require.NoError(t, err)
	s.write("ca.pem", string(authority.GetCertificatePem()))
	require.True(t, s.roots.AppendCertsFromPEM(authority.GetCertificatePem()))
	return s
}

func (s *stack) start(service string) (*exec.Cmd, *grpc.ClientConn) {
	log, err := os.OpenFile(s.path("log"), os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600)
	require.NoError(s.t, err)
	defer log.Close()
	process := exec.Command(testbed.Bin(s.t, "coppice-"+service), "--config", s.path("config.yaml"))
	process.Env, process.Stderr = []string{"TMPDIR=" + s.dir}, log
	require.NoError(s.t, sandboxnet.InNamespace(s.namespace, process.Start))
	s.t.Cleanup(func() { kill(process) })

	conn, err := rpc.Dial("unix:" + s.path(service+".sock"))
	require.NoError(s.t, err)
	s.t.Cleanup(func() { conn.Close() })
	require.Eventually(s.t, func() bool {
		conn.Connect()
		return conn.GetState() == connectivity.Ready
	}, timeout, 10*time.Millisecond)
	return process, conn
}

func (s *stack) dialAPI() *grpc.ClientConn {
	conn, err := rpc.Dial(apiAddress, grpc.WithContextDialer(func(ctx context.Context, address string) (conn net.Conn, err error) {
		err = sandboxnet.InNamespace(s.namespace, func() error {
			conn, err = new(net.Dialer).DialContext(ctx, "tcp", address)
			return err
		})
		return conn, err
	}))
	require.NoError(s.t, err)
	s.t.Cleanup(func() { conn.Close() })
	return conn
}

func kill(process *exec.Cmd) {
	_ = process.Process.Kill()
	_ = process.Wait()
}

func (s *stack) logs() string {
	text, _ := os.ReadFile(s.path("log"))
	return string(text)
}

func (s *stack) asUser() context.Context { return rpc.WithOrganisation(s.t.Context(), organisation) }

func (s *stack) setToken(bindings ...*coppicev1.Binding) {
	_, err := coppicev1.NewSecretServiceClient(s.toCredentials).SetSecret(s.asUser(), &coppicev1.SetSecretRequest{
		Secret: &coppicev1.Secret{Name: "TOKEN", Bindings: bindings}, Value: []byte(token),
	})
	require.NoError(s.t, err)
}

// awaitRecords waits until the audit log has the wanted records, and returns it with one line for each
// record.
func (s *stack) awaitRecords(wanted ...string) string {
	ctx := metadata.AppendToOutgoingContext(s.t.Context(), "authorization", "Bearer "+s.apiKey)
	var lines []string
	for deadline := time.Now().Add(timeout); time.Now().Before(deadline); time.Sleep(20 * time.Millisecond) {
		page, err := s.auditLog.ListAuditRecords(ctx, &coppicev1.ListAuditRecordsRequest{PageSize: 1000})
		require.NoError(s.t, err)
		lines = nil
		for _, r := range page.GetRecords() {
			lines = append(lines, strings.Join(strings.Fields(fmt.Sprintln(
				strings.TrimPrefix(r.GetAction().String(), "AUDIT_ACTION_"), strings.TrimPrefix(r.GetDecision().GetVerdict().String(), "VERDICT_"),
				"("+r.GetDecision().GetRule()+")", r.GetHost(), r.GetPort(), r.GetMethod(), r.GetPath(),
				strings.Join(r.GetQueryNames(), "&"), strings.Join(r.GetSecrets(), ","))), " "))
		}
		if !slices.ContainsFunc(wanted, func(line string) bool { return !slices.Contains(lines, line) }) {
			break
		}
	}
	require.Subset(s.t, lines, wanted)
	return strings.Join(lines, "\n")
}

// guest is a network slot, attached as the node would do it.
type guest struct {
	*stack
	inside  string
	sockets *sandboxnet.Sockets
	node    *net.UnixConn
	rules   *gatewayv1.Rules
	// leaseEnd is zero for a sandbox without a lease.
	leaseEnd time.Duration
}

type rule = coppicev1.HostRule

func allow(rules ...*rule) *coppicev1.Egress { return &coppicev1.Egress{Allow: rules} }

func (s *stack) newGuest(egress *coppicev1.Egress) *guest {
	id := "ses" + strings.ToLower(rand.Text()[:17])
	network, end := newSlot(s.t, filepath.Join(s.dir, id))
	sockets, err := sandboxnet.OpenSockets(end)
	require.NoError(s.t, err)
	s.t.Cleanup(sockets.Close)
	g := &guest{stack: s, inside: network.GetNamespacePath(), sockets: sockets, rules: &gatewayv1.Rules{
		Revision: 1, Egress: egress, Labels: map[string]string{"team": "blue"},
		Subject: &credentialsv1.Subject{Organisation: organisation, SessionId: id, LineageId: id},
	}}
	g.attach()
	return g
}

func newSlot(t testing.TB, dir string) (network *isolationv1.Network, end string) {
	network, err := sandboxnet.CreateSlot(dir, isolationv1.NetworkDevice_NETWORK_DEVICE_VETH)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, sandboxnet.RemoveSlot(dir)) })
	return network, sandboxnet.GatewayNamespace(dir)
}

func (g *guest) attach() {
	node, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: g.path("wire.sock")})
	require.NoError(g.t, err)
	g.t.Cleanup(func() { node.Close() })
	require.NoError(g.t, g.sockets.Send(node, g.rules.GetSubject().GetSessionId(), g.rules, g.leaseEnd))
	_, err = node.Read(make([]byte, 1))
	require.NoError(g.t, err)
	g.node = node
}

func (g *guest) configure(egress *coppicev1.Egress, source string) {
	g.rules.Revision++
	g.rules.Egress, g.rules.PolicySource = egress, source
	_, err := gatewayv1.NewGatewayServiceClient(g.toGateway).Configure(g.t.Context(),
		&gatewayv1.ConfigureRequest{SandboxId: g.rules.GetSubject().GetSessionId(), Rules: g.rules})
	require.NoError(g.t, err)
}

// sh runs a script in the guest, with its name server and authority.
func (g *guest) sh(script string) string {
	ctx, cancel := context.WithTimeout(g.t.Context(), timeout)
	defer cancel()
	command := exec.CommandContext(ctx, "nsenter", "--net="+g.inside, "unshare", "--mount", "sh", "-ec",
		"mount --bind resolv.conf /etc/resolv.conf; mount --bind nsswitch.conf /etc/nsswitch.conf; "+script)
	command.Dir, command.WaitDelay = g.dir, time.Second
	command.Env = []string{"PATH=/usr/bin:/bin", "HOME=" + g.dir}
	for _, name := range []string{"SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO"} {
		command.Env = append(command.Env, name+"="+g.path("ca.pem"))
	}
	output, err := command.CombinedOutput()
	require.NoError(g.t, err, "%s\n%s", script, output)
	return string(output)
}

// curl returns the body and then the status.
func (g *guest) curl(arguments string) string { return g.sh("curl -sS -w '%{http_code}' " + arguments) }

func (g *guest) dialAddress(ctx context.Context, network, address string) (conn net.Conn, err error) {
	err = sandboxnet.InNamespace(g.inside, func() error {
		conn, err = new(net.Dialer).DialContext(ctx, network, address)
		return err
	})
	return conn, err
}

func (g *guest) resolver(network string) *net.Resolver {
	return &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return g.dialAddress(ctx, network, guestnet.Gateway.Addr().String()+":53")
	}}
}

func (g *guest) dial(ctx context.Context, network, hostPort string) (net.Conn, error) {
	host, port, _ := strings.Cut(hostPort, ":")
	addresses, err := g.resolver("udp").LookupHost(ctx, host+".")
	if err != nil {
		return nil, err
	}
	return g.dialAddress(ctx, network, addresses[0]+":"+port)
}

func (g *guest) connect(hostPort string) net.Conn {
	conn, err := g.dial(g.t.Context(), "tcp", hostPort)
	require.NoError(g.t, err)
	require.NoError(g.t, conn.SetDeadline(time.Now().Add(timeout)))
	g.t.Cleanup(func() { conn.Close() })
	return conn
}

func (g *guest) client(http2 bool) *http.Client {
	return &http.Client{Timeout: timeout, Transport: &http.Transport{
		DialContext: g.dial, TLSClientConfig: &tls.Config{RootCAs: g.roots}, ForceAttemptHTTP2: http2, MaxIdleConnsPerHost: 64,
	}}
}

// open returns the body of a response that has begun.
func (g *guest) open(client *http.Client, url string) io.Reader {
	response, err := client.Get(url)
	require.NoError(g.t, err)
	g.t.Cleanup(func() { response.Body.Close() })
	require.Equal(g.t, http.StatusOK, response.StatusCode)
	return response.Body
}
