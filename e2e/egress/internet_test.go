package egress

import (
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/cgi"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/miekg/dns"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/certs"
)

const (
	// domain is the suffix of every host's name.
	domain = "hosts.test"
	// maxHosts is how many hosts are mapped when the stack starts. None can be added later.
	maxHosts = 128
)

// ports are the ports that every host has.
var ports = []int{80, 443, 5432, 8443}

// internet is a fake internet: the hosts, their certificate, and the gateway's only DNS resolver.
type internet struct {
	hosts       []*host
	taken       atomic.Int32
	certificate tls.Certificate
	caFile      string
	resolver    net.PacketConn

	mu      sync.Mutex
	lookups []string
}

// host is a name that --egress-resolve maps to listeners on loopback.
type host struct {
	name      string
	listeners map[int]net.Listener // By the port that guests dial.
}

func newInternet() (*internet, error) {
	n := &internet{}
	for i := range maxHosts {
		h := &host{name: fmt.Sprintf("h%d.%s", i, domain), listeners: map[int]net.Listener{}}
		for _, port := range ports {
			var err error
			if h.listeners[port], err = net.Listen("tcp", "127.0.0.1:0"); err != nil {
				return nil, err
			}
		}
		n.hosts = append(n.hosts, h)
	}
	var err error
	if n.resolver, err = net.ListenPacket("udp", "127.0.0.1:0"); err != nil {
		return nil, err
	}
	go func() { _ = dns.ActivateAndServe(nil, n.resolver, n) }()
	return n, n.createCertificate()
}

// createCertificate makes one self-signed certificate for all hosts.
func (n *internet) createCertificate() error {
	pair, err := certs.SelfSign(&x509.Certificate{
		Subject: pkix.Name{CommonName: domain}, DNSNames: []string{"*." + domain}, IsCA: true, BasicConstraintsValid: true,
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(24 * time.Hour),
	})
	if err != nil {
		return err
	}
	if n.certificate, err = pair.TLS(); err != nil {
		return err
	}
	file, err := os.CreateTemp("", "coppice-hosts-*.pem")
	if err != nil {
		return err
	}
	defer file.Close()
	n.caFile = file.Name()
	_, err = file.Write(pair.Cert)
	return err
}

// options configures a stack that can reach only these hosts.
func (n *internet) options() stack.Options {
	flags := []string{"--egress-ca", n.caFile}
	for _, h := range n.hosts {
		for port, listener := range h.listeners {
			flags = append(flags, "--egress-resolve", fmt.Sprintf("%s:%d=%s", h.name, port, listener.Addr()))
		}
	}
	return stack.Options{Flags: flags, Settings: map[string]any{
		"node.pool_size": 2, "gateway.resolver": n.resolver.LocalAddr().String(),
	}}
}

// ServeDNS records each query. Names under loopback.test resolve to 127.0.0.1, and no others exist.
func (n *internet) ServeDNS(w dns.ResponseWriter, query *dns.Msg) {
	answer, question := new(dns.Msg).SetReply(query), query.Question[0]
	n.mu.Lock()
	n.lookups = append(n.lookups, strings.TrimSuffix(question.Name, "."))
	n.mu.Unlock()
	if answer.Authoritative = true; !dns.IsSubDomain("loopback.test.", question.Name) {
		answer.Rcode = dns.RcodeNameError
	} else if question.Qtype == dns.TypeA {
		answer.Answer = []dns.RR{&dns.A{Hdr: dns.RR_Header{Name: question.Name, Rrtype: dns.TypeA, Class: dns.ClassINET}, A: net.IPv4(127, 0, 0, 1)}}
	}
	_ = w.WriteMsg(answer)
}

// wasLookedUp tells whether the gateway has asked its resolver for a name.
func (n *internet) wasLookedUp(name string) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Contains(n.lookups, name)
}

// host reserves a host for this test. Nothing is served on it yet.
func (r *rig) host() *host {
	i := int(r.internet.taken.Add(1)) - 1
	require.Less(r.t, i, maxHosts, "raise maxHosts")
	h := r.internet.hosts[i]
	r.t.Cleanup(func() {
		for _, listener := range h.listeners {
			_ = listener.Close()
		}
	})
	return h
}

// site is a new host that serves HTTPS on 443 and 8443 and plain HTTP on 80, each in
// HTTP/1 and HTTP/2.
func (r *rig) site(handler http.Handler) *host {
	h := r.host()
	server := &http.Server{
		Handler: handler, Protocols: new(http.Protocols), ErrorLog: log.New(io.Discard, "", 0),
	}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetHTTP2(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	config := &tls.Config{Certificates: []tls.Certificate{r.internet.certificate}, NextProtos: []string{"h2", "http/1.1"}}
	for _, listener := range []net.Listener{h.listeners[80], tls.NewListener(h.listeners[443], config), tls.NewListener(h.listeners[8443], config)} {
		go func() { _ = server.Serve(listener) }()
	}
	r.t.Cleanup(func() { _ = server.Close() })
	return h
}

func (h *host) url(path string) string { return "https://" + h.name + path }

// secretName is a name that no other test uses.
func (h *host) secretName() string {
	label, _, _ := strings.Cut(h.name, ".")
	return "SECRET_" + strings.ToUpper(label)
}

// gitServer serves /repo.git, which is empty, to whoever has the password. It also
// returns the repository's directory.
func (r *rig) gitServer(password string) (handler http.Handler, repository string) {
	root := r.t.TempDir()
	repository = root + "/repo.git"
	git, err := exec.LookPath("git")
	require.NoError(r.t, err)
	require.NoError(r.t, exec.CommandContext(r.ctx, git, "init", "--bare", "--initial-branch=main", repository).Run())
	backend := &cgi.Handler{Path: git, Args: []string{"http-backend"}, Env: []string{"GIT_PROJECT_ROOT=" + root, "GIT_HTTP_EXPORT_ALL=1", "REMOTE_USER=agent"}}
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if _, given, _ := req.BasicAuth(); given != password {
			w.Header().Set("WWW-Authenticate", `Basic realm="git"`)
			http.Error(w, "who are you?", http.StatusUnauthorized)
			return
		}
		req.TransferEncoding = nil // Package cgi refuses a chunked body, which git reads to its end.
		backend.ServeHTTP(w, req)
	}), repository
}
