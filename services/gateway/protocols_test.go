package main

import (
	"bufio"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/coder/websocket"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// withAndWithoutScrubbing runs a test with responses passed on as they are, and then scrubbed.
func withAndWithoutScrubbing(t *testing.T, test func(*testing.T, *guest)) {
	t.Parallel()
	for name, secrets := range map[string][]string{"plain": nil, "scrubbed": {"TOKEN"}} {
		t.Run(name, func(t *testing.T) {
			s := newStack(t)
			s.setToken(&coppicev1.Binding{Host: "api.test"})
			test(t, s.newGuest(&coppicev1.Egress{Allow: []*rule{{Host: "api.test"}}, Secrets: secrets}))
		})
	}
}

func TestHTTPStreams(t *testing.T) {
	withAndWithoutScrubbing(t, func(t *testing.T, g *guest) {
		more := g.serveTwoEvents()
		g.mux.HandleFunc("/echo", func(w http.ResponseWriter, r *http.Request) {
			_ = http.NewResponseController(w).EnableFullDuplex()
			w.Header().Set("Link", "early")
			w.WriteHeader(http.StatusEarlyHints)
			w.Header().Set("Trailer", "Sum")
			for lines := bufio.NewScanner(r.Body); lines.Scan(); w.(http.Flusher).Flush() {
				fmt.Fprintln(w, lines.Text())
			}
			w.Header().Set("Sum", r.Trailer.Get("Sum"))
		})
		g.mux.HandleFunc("/broken", func(w http.ResponseWriter, _ *http.Request) {
			w.(http.Flusher).Flush()
			panic(http.ErrAbortHandler)
		})
		var events []io.Reader
		for _, client := range []*http.Client{g.client(false), g.client(true)} {
			events = append(events, g.open(client, "https://api.test/drip"))
			requireNext(t, events[len(events)-1], "data: 1\n\n")

			rest, send := io.Pipe()
			request, _ := http.NewRequest(http.MethodPost, "https://api.test/echo", io.MultiReader(strings.NewReader("1\n"), rest))
			request.Trailer = http.Header{"Sum": {"3"}}
			response, err := client.Do(request)
			require.NoError(t, err)
			requireNext(t, response.Body, "1\n")
			fmt.Fprint(send, "2\n")
			send.Close()
			last, err := io.ReadAll(response.Body)
			require.NoError(t, err)
			response.Body.Close()
			assert.Equal(t, "2\n", string(last))
			assert.Equal(t, "3", response.Trailer.Get("Sum"))

			requireAborted(t, g.open(client, "https://api.test/broken"))
		}
		close(more)
		for _, stream := range events {
			requireNext(t, stream, "data: 2\n\n")
		}
		assert.Contains(t, g.sh("curl -sS --http1.0 http://api.test/broken || true"), "curl: (56)")
		g.write("upload", strings.Repeat("x", 5<<20))
		assert.Contains(t, g.curl("--http1.1 --data-binary @upload https://api.test"), "body=5242880 200")
		assert.Contains(t, g.curl("-I https://api.test"), "content-length: 40")
		assert.Equal(t, "HTTP/1.1 GET api.test/ upgrade= body=0 200", g.curl("--http2 http://api.test"), "h2c must not be passed on")
	})
}

func TestGRPC(t *testing.T) {
	withAndWithoutScrubbing(t, func(t *testing.T, g *guest) {
		server, checks := grpc.NewServer(), health.NewServer()
		grpc_health_v1.RegisterHealthServer(server, checks)
		g.mux.Handle("/grpc.health.v1.Health/", server)
		for port, security := range map[string]credentials.TransportCredentials{
			"443": credentials.NewTLS(&tls.Config{RootCAs: g.roots}), "80": insecure.NewCredentials(),
		} {
			conn, err := grpc.NewClient("passthrough:///api.test:"+port, grpc.WithTransportCredentials(security),
				grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) { return g.dial(ctx, "tcp", address) }))
			require.NoError(t, err)
			t.Cleanup(func() { conn.Close() })
			client := grpc_health_v1.NewHealthClient(conn)
			_, err = client.Check(t.Context(), &grpc_health_v1.HealthCheckRequest{})
			require.NoError(t, err)
			_, err = client.Check(t.Context(), &grpc_health_v1.HealthCheckRequest{Service: port})
			assert.Equal(t, codes.NotFound, status.Code(err))

			watch, err := client.Watch(t.Context(), &grpc_health_v1.HealthCheckRequest{Service: port})
			require.NoError(t, err)
			for _, want := range []string{"SERVICE_UNKNOWN", "SERVING"} {
				update, err := watch.Recv()
				require.NoError(t, err)
				assert.Equal(t, want, update.GetStatus().String())
				checks.SetServingStatus(port, grpc_health_v1.HealthCheckResponse_SERVING)
			}
		}
	})
}

func TestWebSocket(t *testing.T) {
	withAndWithoutScrubbing(t, func(t *testing.T, g *guest) {
		g.mux.HandleFunc("/socket", func(w http.ResponseWriter, r *http.Request) {
			if socket, err := websocket.Accept(w, r, nil); err == nil {
				conn := websocket.NetConn(t.Context(), socket, websocket.MessageText)
				_, _ = io.Copy(conn, conn)
			}
		})
		socket, _, err := websocket.Dial(t.Context(), "wss://api.test/socket", &websocket.DialOptions{HTTPClient: g.client(false)}) //nolint:bodyclose // Dial owns it.
		require.NoError(t, err)
		conn := websocket.NetConn(t.Context(), socket, websocket.MessageText)
		for _, word := range []string{"one", "two"} {
			fmt.Fprint(conn, word)
			requireNext(t, conn, word)
		}
		g.configure(allow(&rule{Host: "api.test", Methods: []string{"POST"}}), "")
		_, _, err = socket.Read(t.Context())
		assert.Error(t, err)
	})
}

func TestOpaqueStreams(t *testing.T) {
	t.Parallel()
	s := newStack(t)
	database := s.listen(":5432")
	go func() {
		for conn, err := database.Accept(); err == nil; conn, err = database.Accept() {
			fmt.Fprint(conn, "hello ")
			n, _ := io.Copy(io.Discard, conn)
			fmt.Fprint(conn, n)
			conn.Close()
		}
	}()
	g := s.newGuest(allow(&rule{Host: "*.test", Ports: []uint32{443, 5432}, Opaque: true}, &rule{Host: "other.test"}))

	conn := g.connect("db.test:5432")
	requireNext(t, conn, "hello ")
	fmt.Fprint(conn, "query")
	require.NoError(t, conn.(*net.TCPConn).CloseWrite())
	requireNext(t, conn, "5")

	assert.Contains(t, g.curl("--cacert world.pem https://api.test"), "GET api.test/", "the host's own certificate is seen")
	assert.Contains(t, g.curl("https://other.test"), "GET other.test/", "the narrower rule is inspected")
	assert.Contains(t, g.sh("curl -sS --cacert world.pem https://other.test --connect-to ::api.test: || true"), "curl: (35)")
	s.awaitRecords("CONNECT DENY (same-host) api.test 443")

	conn = g.connect("db.test:5432")
	requireNext(t, conn, "hello ")
	g.configure(nil, "")
	_, err := io.ReadAll(conn)
	assert.ErrorContains(t, err, "reset")
}

// Python 3.13 applies these checks by default.
func TestCertificatesPassStrictChecks(t *testing.T) {
	t.Parallel()
	g := newStack(t).newGuest(nil)
	for _, target := range []string{"api.test", strings.Repeat("long.", 20) + "test"} {
		assert.Contains(t, g.sh("openssl s_client -x509_strict -verify_return_error -CAfile ca.pem -verify_hostname "+target+" -connect "+target+":443 </dev/null"), "Verification: OK")
	}
}
