package main

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// readHeader returns the lines of an HTTP/1 message's header as they are on the wire, or nil at the end.
func readHeader(from *bufio.Reader) (lines []string) {
	for {
		line, err := from.ReadString('\n')
		if err != nil || line == "\r\n" {
			return lines
		}
		lines = append(lines, strings.TrimSuffix(line, "\r\n"))
	}
}

func onTheWire(lines []string) string { return strings.Join(lines, "\r\n") + "\r\n\r\n" }

// serveHeader answers each request, which must have no body, with one header. It reports what it received.
func serveHeader(listener net.Listener, header []string) chan []string {
	received := make(chan []string, 1)
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func() {
				defer conn.Close()
				from := bufio.NewReader(conn)
				for request := readHeader(from); request != nil; request = readHeader(from) {
					received <- request
					fmt.Fprint(conn, "HTTP/1.1 103 Early Hints\r\nlink: early\r\n\r\n", onTheWire(header))
				}
			}()
		}
	}()
	return received
}

var oddTargets = []string{
	"/a//b", "//a", "/a/./b/../c/.", "/../a", "/%7e%7E%41%2f%2F%2e%2E", "/a/..%2fb", "/a/..;/b", `/a\..\b`, "/a%00",
	`/a|{b}^"<>%2F`, "/é\xff", "/a+b;c=d,e@f:[g]", "/a#b", "/?", "/?b=1;a=%2f+%zz&&b=é|#",
}

func TestMessagesPassAsTheyWereSent(t *testing.T) {
	t.Parallel()
	s := newStack(t)
	g := s.newGuest(allow(&rule{Host: "api.test", Ports: []uint32{80, 8080, 8443}}))
	response := []string{"HTTP/1.1 200 OK", "x-amz-meta-camelCase: 1", "ETag: 2", "content-type: a/b", "Pragma: no-cache", "Proxy-Authenticate: Basic", "Content-Length: 0"}
	requests := [][]string{
		{"GET / HTTP/1.1", "Host: API.test.", "SOAPAction: a", "user-agent: b", "x-twice: 1", "x-twice: 2", "X-Empty: "},
		{"DELETE / HTTP/1.1", "Host: api.test", "content-length: 0", "Connection: keep-alive", "Expect: 100-continue"},
		{"PUT / HTTP/1.1", "Host: api.test", "Content-Length: 0", "Pragma: no-cache", "Proxy-Authorization: Bearer a"},
		{"GET / HTTP/1.1", "Host: api.test", "pragma: no-cache", "cache-control: no-cache", "Accept-Encoding: odd", "X-Forwarded-For: a"},
	}
	for _, target := range oddTargets {
		requests = append(requests, []string{"GET " + target + " HTTP/1.1", "Host: api.test"})
	}
	for conn, received := range map[net.Conn]chan []string{
		g.connect("api.test:8080"): serveHeader(s.listen(":8080"), response),
		tls.Client(g.connect("api.test:8443"), &tls.Config{RootCAs: g.roots, ServerName: "api.test"}): serveHeader(
			tls.NewListener(s.listen(":8443"), &tls.Config{Certificates: []tls.Certificate{s.identity}}), response),
	} {
		from := bufio.NewReader(conn)
		send := func(request ...string) []string {
			fmt.Fprint(conn, onTheWire(request))
			require.ElementsMatch(t, response, readHeader(from), request)
			return <-received
		}
		for _, request := range requests {
			assert.ElementsMatch(t, request, send(request...))
		}
		assert.Equal(t, "Host: api.test", send("GET / HTTP/1.1", "Host: [api.test]")[1])
		assert.Regexp(t, `^GET https?://api.test//other.test/\|%2F `, send("GET //other.test/|%2F HTTP/1.1", "Host: api.test")[0])
	}

	server := &http.Server{Protocols: new(http.Protocols), Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.Host, r.RequestURI, " ")
	})}
	server.Protocols.SetUnencryptedHTTP2(true)
	listener := s.listen(":8081")
	go func() { _ = server.Serve(listener) }()
	defer server.Close()
	g.configure(allow(&rule{Host: "api.test", Ports: []uint32{8081}}), "")
	for _, target := range append(oddTargets, "//other.test/|%2F") {
		assert.Equal(t, "API.test.:8081"+target+" 200", g.curl("--http2-prior-knowledge -H 'Host: API.test.:8081' --request-target '"+target+"' api.test:8081"))
	}
	s.awaitRecords("REQUEST ALLOW (allow api.test) api.test 8081 GET /a//b", "REQUEST ALLOW (allow api.test) api.test 8080 GET /%C3%A9%FF")
}

func TestAPathIsNormalisedOnlyWhereARuleDependsOnIt(t *testing.T) {
	t.Parallel()
	s := newStack(t)
	more := s.serveTwoEvents()
	s.setToken(&coppicev1.Binding{Host: "other.test", Paths: []string{"/open/*"}}, &coppicev1.Binding{Host: "api.test"})
	s.mux.HandleFunc("/open/", func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.Host, r.RequestURI, " secret=", r.Header.Get("Authorization") == token, " ")
	})
	egress := allow(&rule{Host: "*.test"})
	g := s.newGuest(egress)
	const hidden = "/open/..%2fadmin"
	const (
		byHost = `package p
			decision := {"verdict": "deny"} if { input.host == "other.test"; input.path == "/admin" } else := data.coppice.builtin.decision`
		byTool = `package p
			tool_decision := {"verdict": "deny", "reason": input.path} if { input.path == "/admin" } else := {"verdict": "allow"}`
		asks = `package p
			decision := {"verdict": "ask"}`
		call = ` -d '{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "a"}}'`
	)
	for _, c := range []struct{ policy, arguments, want string }{
		{byHost, "https://api.test/open/%61", "api.test/open/%61 "},
		{byHost, "https://other.test/open/%61", "other.test/open/a "},
		{byHost, "https://other.test//admin", "403"},
		{byHost, "https://other.test" + hidden, "(rule: well-formed)"},
		{byTool, "https://api.test/open/%61 -d '{}'", "api.test/open/%61 "},
		{byTool, "https://api.test/open/%61" + call, "api.test/open/a "},
		{byTool, "https://api.test/open/../admin" + call, "(rule: policy): /admin"},
		{byTool, "https://api.test" + hidden + call, "(rule: well-formed)"},
		{asks, "https://api.test" + hidden, "(rule: well-formed)"},
	} {
		g.configure(egress, c.policy)
		assert.Contains(t, g.curl("--path-as-is "+c.arguments), c.want, "%s\n%s", c.policy, c.arguments)
	}

	g.rules.CeilingSource = byHost
	g.configure(egress, "")
	assert.Contains(t, g.curl("--path-as-is https://other.test//admin"), "of the organisation's ceiling")
	g.rules.CeilingSource = ""

	g.configure(egress, "")
	client := g.client(true)
	verbatim, unaffected := g.open(client, "https://other.test/%64rip"), g.open(client, "https://api.test/%64rip")
	g.configure(egress, byHost)
	requireAborted(t, verbatim)
	close(more)
	requireNext(t, unaffected, "data: 1\n\ndata: 2\n\n")
	s.awaitRecords("REQUEST DENY (policy-changed) other.test 443 GET /%64rip")

	g.configure(&coppicev1.Egress{Secrets: []string{"TOKEN"}}, "")
	for arguments, want := range map[string]string{
		"https://other.test//open/./%61":                     "other.test/open/a secret=true 200",
		"https://other.test/open/../admin":                   "other.test/admin upgrade",
		"https://other.test" + hidden:                        "(rule: well-formed)",
		"https://api.test/open/%61 -H 'Host: API.test.:443'": "api.test:443/open/%61 secret=true 200",
	} {
		assert.Contains(t, g.curl("--path-as-is -H 'Authorization: "+g.placeholder()+"' "+arguments), want, arguments)
	}
	s.awaitRecords("REQUEST ALLOW (secret other.test) other.test 443 GET /open/a TOKEN", "REQUEST ALLOW (secret other.test) other.test 443 GET /admin")
}

func TestAHeaderRuleIsNotSpelledByTheGuest(t *testing.T) {
	t.Parallel()
	s := newStack(t)
	received := serveHeader(tls.NewListener(s.listen(":8443"), &tls.Config{Certificates: []tls.Certificate{s.identity}}), []string{"HTTP/1.1 204 No Content"})
	egress := allow(&rule{Host: "api.test", Ports: []uint32{8443}})
	egress.Headers = []*coppicev1.HeaderRule{{Host: "api.test", Name: "X-Team", Value: []*coppicev1.HeaderPart{{Part: &coppicev1.HeaderPart_Text{Text: "blue"}}}}}
	require.Equal(t, "204", s.newGuest(egress).curl("--http1.1 -H 'x-tEAM: red' https://api.test:8443"))
	assert.Contains(t, <-received, "X-Team: blue")
}
