package egress

import (
	"fmt"
	"net"
	"net/http"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

const greeting = "hello"

var greeter = http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, greeting) })

// request is a script that prints a response's body and then its status.
func request(args string) string { return "curl -sS -w ' %{http_code}' " + args }

// requireReaches checks that a greeter answers each request.
func (s session) requireReaches(requests ...string) {
	s.t.Helper()
	for _, args := range requests {
		assert.Equal(s.t, greeting+" 200", s.sh(request(args)), args)
	}
}

// requireDenied checks that a request gets a 403 with a rule, and with some text in its reason.
func (s session) requireDenied(args, rule, reason string) {
	s.t.Helper()
	answer := s.sh(request(args))
	assert.Contains(s.t, answer, "(rule: "+rule+")", args)
	assert.Contains(s.t, answer, reason, args)
	assert.True(s.t, strings.HasSuffix(answer, " 403"), "%s\n%s", args, answer)
}

func TestEverythingIsDeniedByDefault(t *testing.T) {
	r := shared(t)
	w, s := r.recordingSite(), r.create()
	for _, url := range []string{w.url("/"), "http://" + w.name, w.url(":8443/")} {
		s.requireDenied(url, "default", w.name+" is not among the hosts that this session may reach")
	}
	assert.Contains(t, s.sh("curl -sSi "+w.url("/")), "coppice-rule: default")
	// The reason must arrive even while an upload is still in progress.
	s.sh("head -c 300K /dev/zero >upload")
	for _, version := range []string{"--http1.1", "--http2"} {
		s.requireDenied(version+" --data-binary @upload "+w.url("/"), "default", "is not among")
	}
	assert.Empty(t, w.take())
}

func TestRulesByWildcardPortAndMethod(t *testing.T) {
	r := shared(t)
	first, second := r.site(greeter), r.site(greeter)

	s := r.create("--allow", "*."+domain)
	s.requireReaches(first.url("/"), "http://"+second.name, "https://"+strings.ToUpper(first.name)+".")
	s.requireDenied("https://"+domain, "default", "is not among")
	s.requireDenied("https://not"+domain, "default", "is not among")
	s.requireDenied(first.url(":8443/"), "allow *."+domain, "port 8443")

	s = r.create("--allow", first.name+":8443", "--allow", "GET,PUT "+second.name)
	s.requireReaches(first.url(":8443/"), second.url("/"), "-X PUT "+second.url("/"))
	s.requireDenied(first.url("/"), "allow "+first.name, "port 443")
	s.requireDenied("-d x "+second.url("/"), "allow "+second.name, "only GET, PUT may be sent")
}

func TestTheResolverSeesNoDeniedName(t *testing.T) {
	r := shared(t)
	s := r.create("--allow", "*.allowed.test")
	s.requireDenied("https://leak.denied.test", "default", "is not among")
	s.sh("getent hosts quiet.allowed.test")
	assert.Contains(t, s.sh(request("https://dialled.allowed.test")), "there is no such host\n 502")

	assert.True(t, r.internet.wasLookedUp("dialled.allowed.test"))
	assert.False(t, r.internet.wasLookedUp("leak.denied.test"))
	assert.False(t, r.internet.wasLookedUp("quiet.allowed.test"), "a lookup alone sends nothing")
}

func TestAnAllowedNameDoesNotLeadToLoopback(t *testing.T) {
	r := shared(t)
	w := r.recordingSite()
	target := "inward.loopback.test:" + strconv.Itoa(w.listeners[80].Addr().(*net.TCPAddr).Port)
	r.create("--allow", target).requireDenied("http://"+target, "address-guard", "not a public one")
	assert.Empty(t, w.take())
}

func TestARequestsHostMustMatchItsConnection(t *testing.T) {
	r := shared(t)
	dialled, named := r.recordingSite(), r.recordingSite()
	s := r.create("--allow", dialled.name, "--allow", named.name)
	host := "-H 'Host: " + named.name + "' "
	for _, args := range []string{"--http1.1 " + dialled.url("/"), "--http2 " + dialled.url("/"), "http://" + dialled.name} {
		s.requireDenied(host+args, "same-host", "Host header")
	}
	s.requireDenied(fmt.Sprintf("--connect-to ::%s: -H 'Host: %[1]s' %s", dialled.name, named.url("/")), "same-host", "TLS server name")
	assert.Empty(t, dialled.take())

	const show = "-sS -o /dev/null -w '%{http_code} on %{num_connects} new, ' "
	assert.Equal(t, "200 on 1 new, 403 on 0 new,", s.sh("curl "+show+dialled.url("/")+" --next "+show+host+dialled.url("/")))
	assert.Len(t, dialled.take(), 1)
	assert.Empty(t, named.take())
}

func TestAnUpdateAppliesToTheNextRequest(t *testing.T) {
	r := shared(t)
	h, s := r.site(greeter), r.create()
	for range 2 {
		s.requireDenied(h.url("/"), "default", "is not among")
		r.coppice("update", s.id, "--allow", h.name)
		s.requireReaches(h.url("/"))
		r.coppice("update", s.id, "--remove-allow", h.name)
	}
}
