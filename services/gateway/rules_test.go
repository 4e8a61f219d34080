package main

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestDeniedRequestsGetAReasonAndAreNotSent(t *testing.T) {
	t.Parallel()
	s := newStack(t)
	g := s.newGuest(allow(&rule{Host: "API.test", Methods: []string{"get"}}, &rule{Host: "203.0.113.0/28"}))

	assert.Equal(t, "HTTP/2.0 GET api.test/a?key=hush upgrade= body=0 200", g.curl("https://api.test/a?key=hush"))
	assert.Equal(t, "HTTP/1.1 GET 203.0.113.10/ upgrade= body=0 200", g.curl("--http1.1 https://203.0.113.10"))
	for arguments, want := range map[string]string{
		"https://other.test/x":                   "(rule: default): other.test is not among the hosts that this session may reach\n403",
		"http://other.test":                      "(rule: default)",
		"http://203.0.113.99":                    "203.0.113.99 is not among",
		"http://240.0.0.9":                       "(rule: unknown-address)",
		"https://api.test:8443":                  "port 8443 of api.test is not allowed\n403",
		"https://api.test -d x":                  "(rule: allow api.test): only GET may be sent to api.test, not POST\n403",
		"https://api.test -H 'Host: other.test'": "Host header names another host or port\n403",
		"http://api.test -H 'Host: api.test:81'": "Host header names another",
		"https://other.test --connect-to ::api.test: -H 'Host: api.test'": "TLS server name names another",
		"https://api.test -H 'X-HTTP-Method-Override: DELETE'":            "(rule: method-override)",
		"https://api.test -H 'X-HTTP-Method-Override: get'":               "body=0 200",
		"https://other.test -X OPTIONS --request-target '*'":              "(rule: default)",
		"http://api.test -X OPTIONS --request-target '*'":                 "(rule: well-formed)",
		"http://api.test -X CONNECT":                                      "(rule: well-formed)",
		"http://api.test -H \"Big: $(printf %080000d 1)\"":                "431",
	} {
		assert.Contains(t, g.curl(arguments), want, arguments)
	}
	ssh := g.connect("api.test:443")
	fmt.Fprint(ssh, "SSH-2.0-test\r\n")
	said, _ := io.ReadAll(ssh)
	assert.Contains(t, string(said), "allow tcp://api.test:443")

	var resolved []any
	s.resolved.Range(func(name, _ any) bool { resolved = append(resolved, name); return true })
	assert.Equal(t, []any{"api.test"}, resolved)
	records := s.awaitRecords(
		"LOOKUP ALLOW (allow api.test) api.test 0", "CONNECT ALLOW (allow api.test) api.test 443",
		"REQUEST ALLOW (allow api.test) api.test 443 GET /a key", "REQUEST DENY (allow api.test) api.test 443 POST /",
		"LOOKUP DENY (default) other.test 0", "CONNECT DENY (default) other.test 443", "REQUEST DENY (default) other.test 443 GET /x",
		"CONNECT DENY (http-only) api.test 443")
	assert.NotContains(t, records+s.logs(), "hush")
}

func TestUpstreamsAreGuardedAndVerified(t *testing.T) {
	t.Parallel()
	s := newStack(t, `allow_networks: [10.1.0.0/16]`, `resolve: ["fixed.test:8080=127.0.0.1:80"]`)
	g := s.newGuest(allow(&rule{Host: "*", Ports: []uint32{80, 81, 443, 8080}}, &rule{Host: "0.0.0.0/0"}))
	for arguments, want := range map[string]string{
		"http://private.test":    "(rule: address-guard)",
		"http://10.0.0.5":        "(rule: address-guard)",
		"http://listed.test":     "GET listed.test/",
		"http://fixed.test:8080": "GET fixed.test:8080/",
		"http://absent.test":     "there is no such host\n502",
		"http://api.test:81":     "it refused the connection\n502",
		"https://impostor.test":  "not valid for its name\n502",
	} {
		assert.Contains(t, g.curl(arguments), want, arguments)
	}
	s.awaitRecords("REQUEST DENY (address-guard) private.test 80 GET /")
}

func TestPolicySeesThePathThatIsSent(t *testing.T) {
	t.Parallel()
	g := newStack(t).newGuest(nil)
	egress := allow(&rule{Host: "api.test"})
	egress.Policy = "mine"
	g.configure(egress, `package mine
		decision := {"verdict": "deny", "rule": "no-admin", "reason": input.session.labels.team} if {
			startswith(input.path, "/admin")
		} else := data.coppice.builtin.decision`)
	for _, path := range []string{"/admin", "//admin", "/x/../admin", "/%61dmin", "/x/%2e%2e/admin"} {
		assert.Contains(t, g.curl("--path-as-is https://api.test"+path), "(rule: no-admin): blue\n403", path)
	}
	assert.Contains(t, g.curl("--path-as-is 'https://api.test/admin/..//@a%2fb/?x=1;y=%zz'"), " api.test/@a%2Fb/?x=1;y=%zz ")
	assert.Regexp(t, `(?s)rule: well-formed.*400$`, g.curl("https://api.test/a/..%2fadmin"))

	g.configure(egress, "")
	assert.Contains(t, g.curl("https://api.test"), "policy, mine, has been deleted\n403")
	g.rules.Revision = 0
	g.configure(allow(&rule{Host: "api.test"}), "")
	assert.Contains(t, g.curl("https://api.test"), "has been deleted", "an older revision is ignored")
}

func TestTighteningClosesOnlyWhatIsNowDenied(t *testing.T) {
	t.Parallel()
	s := newStack(t)
	more := s.serveTwoEvents()
	g := s.newGuest(allow(&rule{Host: "*.test"}))
	client := g.client(true)
	kept, sibling, other := g.open(client, "https://api.test/drip"), g.open(client, "https://api.test/%64rip"), g.open(client, "https://other.test/drip")
	response, err := client.Post("https://api.test/drip", "", nil)
	require.NoError(t, err)
	defer response.Body.Close()

	g.configure(allow(&rule{Host: "api.test", Methods: []string{"GET"}}), "")
	requireAborted(t, other)
	requireAborted(t, response.Body)
	close(more)
	requireNext(t, kept, "data: 1\n\ndata: 2\n\n")
	requireNext(t, sibling, "data: 1\n\ndata: 2\n\n")
	s.awaitRecords("CONNECT DENY (default) other.test 443", "REQUEST DENY (allow api.test) api.test 443 POST /drip")
}

func TestAddressesOutlastTheGatewayAndConnectionsDoNotOutlastTheNode(t *testing.T) {
	t.Parallel()
	s := newStack(t)
	s.serveTwoEvents()
	g := s.newGuest(allow(&rule{Host: "api.test"}))
	addresses, err := g.resolver("tcp").LookupHost(t.Context(), "api.test.")
	require.NoError(t, err)
	require.Len(t, addresses, 1)
	cached := "https://api.test --resolve api.test:443:" + addresses[0]

	kill(s.gateway)
	assert.Contains(t, g.sh("curl -sS -m 0.3 "+cached+" || true"), "(28)")
	s.gateway, s.toGateway = s.start("gateway")
	g.attach()
	assert.Contains(t, g.curl(cached), "GET api.test/")

	download := g.open(g.client(false), "https://api.test/drip")
	require.NoError(t, g.node.Close())
	requireAborted(t, download)
}

func TestLimitsApplyToEachSessionSeparately(t *testing.T) {
	t.Parallel()
	s := newStack(t, "max_connections: 2", "max_bandwidth: 512KiB")
	s.serveTwoEvents()
	g, neighbour := s.newGuest(allow(&rule{Host: "api.test"})), s.newGuest(allow(&rule{Host: "api.test"}))
	for range 2 {
		g.open(g.client(false), "http://api.test/drip")
	}
	assert.Contains(t, g.curl("https://api.test"), "already has 2 connections open\n429")

	start := time.Now()
	response, err := neighbour.client(false).Post("http://api.test", "", strings.NewReader(strings.Repeat("x", 320<<10)))
	require.NoError(t, err)
	defer response.Body.Close()
	assert.Equal(t, http.StatusOK, response.StatusCode)
	assert.Greater(t, time.Since(start), 450*time.Millisecond, "256 KiB beyond the burst take half a second")
}
