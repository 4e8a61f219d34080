package main

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/miekg/dns"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/certs"
	"github.com/coppice/coppice/internal/sandboxnet"
	"github.com/coppice/coppice/internal/testbed"
)

// world stands in for the internet: a namespace with no route out, where every
// address is local and leads to the test's own servers.
type world struct {
	t              testing.TB
	dir, namespace string
	// mux serves ports 80 and 443. By default it describes the request.
	mux *http.ServeMux
	// resolved holds the names that the resolver has been asked for.
	resolved sync.Map
	// identity is the certificate of api.test and other.test.
	identity tls.Certificate
}

func newWorld(t testing.TB) *world {
	w := &world{t: t, dir: testbed.Dir(t), mux: http.NewServeMux()}
	_, w.namespace = newSlot(t, w.path("world"))
	w.mux.HandleFunc("/", func(out http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		fmt.Fprintf(out, "%s %s %s%s upgrade=%s body=%d ", r.Proto, r.Method, r.Host, r.RequestURI, r.Header.Get("Upgrade"), len(body))
	})
	w.identity = w.certificate()
	server := &http.Server{
		Handler: w.mux, Protocols: new(http.Protocols), ErrorLog: log.New(io.Discard, "", 0),
		TLSConfig: &tls.Config{Certificates: []tls.Certificate{w.identity}},
	}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetHTTP2(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	plain, secure := w.listen(":80"), w.listen(":443")
	go func() { _ = server.Serve(plain) }()
	go func() { _ = server.ServeTLS(secure, "", "") }()
	t.Cleanup(func() { server.Close() })

	var packets net.PacketConn
	require.NoError(t, sandboxnet.InNamespace(w.namespace, func() (err error) {
		packets, err = net.ListenPacket("udp4", "127.0.0.1:53")
		return err
	}))
	t.Cleanup(func() { packets.Close() })
	go func() { _ = dns.ActivateAndServe(nil, packets, dns.HandlerFunc(w.resolve)) }()
	return w
}

func (w *world) path(name string) string { return filepath.Join(w.dir, name) }

func (w *world) write(name, text string) {
	require.NoError(w.t, os.WriteFile(w.path(name), []byte(text), 0o600))
}

func (w *world) listen(address string) (listener net.Listener) {
	require.NoError(w.t, sandboxnet.InNamespace(w.namespace, func() (err error) {
		listener, err = net.Listen("tcp4", address)
		return err
	}))
	w.t.Cleanup(func() { listener.Close() })
	return listener
}

func (w *world) resolve(out dns.ResponseWriter, query *dns.Msg) {
	question, reply := query.Question[0], new(dns.Msg).SetReply(query)
	w.resolved.Store(strings.TrimSuffix(question.Name, "."), true)
	reply.RecursionAvailable = true
	address := "203.0.113.10"
	switch question.Name {
	case "private.test.":
		address = "10.0.0.5"
	case "listed.test.":
		address = "10.1.0.5"
	case "absent.test.":
		reply.Rcode = dns.RcodeNameError
	}
	if question.Qtype == dns.TypeA && reply.Rcode == dns.RcodeSuccess {
		reply.Answer = []dns.RR{&dns.A{Hdr: dns.RR_Header{Name: question.Name, Rrtype: dns.TypeA, Class: dns.ClassINET}, A: net.ParseIP(address)}}
	}
	_ = out.WriteMsg(reply)
}

func (w *world) certificate() tls.Certificate {
	template := &x509.Certificate{
		DNSNames: []string{"api.test", "other.test"}, IPAddresses: []net.IP{net.ParseIP("203.0.113.10")},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour),
	}
	template.Subject.CommonName = "world"
	pair, err := certs.SelfSign(template)
	require.NoError(w.t, err)
	w.write("world.pem", string(pair.Cert))
	certificate, err := pair.TLS()
	require.NoError(w.t, err)
	return certificate
}

// serveTwoEvents serves /drip: a first event, and a second once the channel is closed.
func (w *world) serveTwoEvents() chan struct{} {
	more := make(chan struct{})
	w.mux.HandleFunc("/drip", func(out http.ResponseWriter, r *http.Request) {
		out.Header().Set("Content-Type", "text/event-stream")
		fmt.Fprint(out, "data: 1\n\n")
		out.(http.Flusher).Flush()
		select {
		case <-more:
			fmt.Fprint(out, "data: 2\n\n")
		case <-r.Context().Done():
		}
	})
	return more
}

func requireNext(t testing.TB, from io.Reader, want string) {
	t.Helper()
	got := make([]byte, len(want))
	_, err := io.ReadFull(from, got)
	require.NoError(t, err)
	require.Equal(t, want, string(got))
}

// requireAborted requires a stream to end with an error before the client times out.
func requireAborted(t testing.TB, from io.Reader) {
	t.Helper()
	_, err := io.ReadAll(from)
	require.Error(t, err)
	require.False(t, os.IsTimeout(err), err)
}
