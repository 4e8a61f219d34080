package main

import (
	"fmt"
	"io"
	"net/http"
	"net/http/cgi"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/placeholder"
	"github.com/coppice/coppice/internal/testbed"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const token = "the-real-token-0123456789"

func (g *guest) placeholder() string {
	return placeholder.For(g.rules.GetSubject().GetLineageId(), "TOKEN")
}

// needToken serves /private, which gives back the token that it wants.
func (w *world) needToken() {
	w.mux.HandleFunc("/private", func(out http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer "+token {
			out.WriteHeader(http.StatusUnauthorized)
			return
		}
		fmt.Fprint(out, "welcome, ", token, " ")
	})
}

func TestSecretAllowsItsHostUntilItIsRevoked(t *testing.T) {
	t.Parallel()
	s := newStack(t)
	s.needToken()
	s.serveTwoEvents()
	s.mux.HandleFunc("/hint", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Link", token)
		w.WriteHeader(http.StatusEarlyHints)
	})
	s.setToken(&coppicev1.Binding{Host: "api.test"})
	g := s.newGuest(&coppicev1.Egress{Secrets: []string{"TOKEN"}, Allow: []*rule{{Host: "other.test"}}})
	bearer := "-H 'Authorization: Bearer " + g.placeholder() + "' "

	answer := g.curl(bearer+"https://api.test/private") + g.curl("-i https://api.test/hint")
	assert.Contains(t, answer, "welcome")
	assert.Equal(t, "401", g.curl(bearer+"https://other.test/private"))
	assert.NotContains(t, answer+s.awaitRecords("REQUEST ALLOW (secret api.test) api.test 443 GET /private TOKEN")+s.logs(), token)

	download := g.open(g.client(false), "https://api.test/drip")
	_, err := coppicev1.NewSecretServiceClient(s.toCredentials).DeleteSecret(s.asUser(), &coppicev1.DeleteSecretRequest{Name: "TOKEN"})
	require.NoError(t, err)
	requireAborted(t, download)
	assert.Contains(t, g.curl(bearer+"https://api.test/private"), "(rule: default)")
}

func TestRevokingEndsOnlyTheStreamsThatCarriedTheSecret(t *testing.T) {
	t.Parallel()
	s := newStack(t)
	more := s.serveTwoEvents()
	s.setToken(&coppicev1.Binding{Host: "api.test", Position: &coppicev1.Binding_QueryParameter{QueryParameter: "key"}})
	g := s.newGuest(&coppicev1.Egress{Secrets: []string{"TOKEN"}, Allow: []*rule{{Host: "api.test"}}})
	with, without := g.open(g.client(true), "https://api.test/drip?key="+g.placeholder()), g.open(g.client(true), "https://api.test/drip")
	requireNext(t, with, "data: 1\n\n")

	_, err := coppicev1.NewSecretServiceClient(s.toCredentials).DeleteSecret(s.asUser(), &coppicev1.DeleteSecretRequest{Name: "TOKEN"})
	require.NoError(t, err)
	requireAborted(t, with)
	s.awaitRecords("REQUEST DENY (secret-revoked) api.test 443 GET /drip")
	close(more)
	requireNext(t, without, "data: 1\n\ndata: 2\n\n")
}

func TestAGrantEndsTheStreamsThatWouldNotMaskIt(t *testing.T) {
	t.Parallel()
	s := newStack(t)
	more := s.serveTwoEvents()
	s.setToken(&coppicev1.Binding{Host: "api.test"})
	hosts := []*rule{{Host: "api.test"}, {Host: "other.test"}}
	g := s.newGuest(allow(hosts...))
	bound, other := g.open(g.client(true), "https://api.test/drip"), g.open(g.client(true), "https://other.test/drip")
	requireNext(t, bound, "data: 1\n\n")

	g.configure(&coppicev1.Egress{Secrets: []string{"TOKEN"}, Allow: hosts}, "")
	requireAborted(t, bound)
	s.awaitRecords("REQUEST DENY (secret-granted) api.test 443 GET /drip")
	close(more)
	requireNext(t, other, "data: 1\n\ndata: 2\n\n")
}

func TestAHostThatAnExpiredSecretAllowedSaysSo(t *testing.T) {
	t.Parallel()
	s := newStack(t)
	g := s.newGuest(&coppicev1.Egress{Secrets: []string{"TOKEN"}})
	_, err := coppicev1.NewSecretServiceClient(s.toCredentials).SetSecret(s.asUser(), &coppicev1.SetSecretRequest{Value: []byte(token), Secret: &coppicev1.Secret{
		Name: "TOKEN", Bindings: []*coppicev1.Binding{{Host: "api.test"}}, ExpireTime: timestamppb.New(time.Now().Add(3 * time.Second)),
	}})
	require.NoError(t, err)
	var answer string
	for deadline := time.Now().Add(timeout); !strings.Contains(answer, "expired") && time.Now().Before(deadline); time.Sleep(200 * time.Millisecond) {
		answer = g.curl("https://api.test/ || true") // The expiry may cut one.
	}
	assert.Contains(t, answer, "(rule: secret-expired): the secret TOKEN expired at")
	assert.Contains(t, g.curl("https://other.test/"), "(rule: default)")
}

func TestGitClonesAndPushes(t *testing.T) {
	t.Parallel()
	s := newStack(t)
	testbed.Run(t, "git", "init", "--bare", "-b", "main", s.path("repo.git"))
	backend := &cgi.Handler{Path: "/usr/bin/git", Args: []string{"http-backend"}, Env: []string{"GIT_PROJECT_ROOT=" + s.dir, "GIT_HTTP_EXPORT_ALL=1", "REMOTE_USER=agent"}}
	s.mux.HandleFunc("/repo.git/", func(w http.ResponseWriter, r *http.Request) {
		if _, password, _ := r.BasicAuth(); password != token {
			w.Header().Set("WWW-Authenticate", "Basic")
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		backend.ServeHTTP(w, r)
	})
	s.setToken(&coppicev1.Binding{Host: "api.test", Position: &coppicev1.Binding_BasicAuth{BasicAuth: true}})
	g := s.newGuest(&coppicev1.Egress{Secrets: []string{"TOKEN"}})
	assert.Equal(t, "text\n", g.sh(`url=https://agent:`+g.placeholder()+`@api.test/repo.git
		git clone -q $url one 2>/dev/null; cd one; echo text >file; git add file
		git -c user.name=a -c user.email=a@api.test commit -qm one; git push -q origin HEAD:main
		git clone -q $url ../two; cat ../two/file`))
	assert.Contains(t, g.sh("git clone https://other.test/repo.git three || true"), "remote: Denied by the Coppice gateway")
}

func TestSessionsShareNoUpstreamConnection(t *testing.T) {
	t.Parallel()
	s := newStack(t)
	s.mux.HandleFunc("/peer", func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, netip.MustParseAddrPort(r.RemoteAddr).Port())
	})
	one, two := s.newGuest(allow(&rule{Host: "api.test"})), s.newGuest(allow(&rule{Host: "api.test"}))
	first := one.curl("https://api.test/peer")
	assert.Equal(t, first, one.curl("https://api.test/peer"))
	assert.NotEqual(t, first, two.curl("https://api.test/peer"))
}

// BenchmarkRequests sends HTTPS requests with policy, injection, scrubbing and the
// audit log on, from 8 connections for each core.
func BenchmarkRequests(b *testing.B) {
	s := newStack(b)
	s.needToken()
	s.setToken(&coppicev1.Binding{Host: "api.test"})
	g := s.newGuest(&coppicev1.Egress{Secrets: []string{"TOKEN"}})
	client := g.client(false)
	b.SetParallelism(8)
	b.ResetTimer()
	b.RunParallel(func(pb *testing.PB) {
		request, _ := http.NewRequest(http.MethodGet, "https://api.test/private", nil)
		request.Header.Set("Authorization", "Bearer "+g.placeholder())
		for pb.Next() {
			response, err := client.Do(request)
			if !assert.NoError(b, err) {
				return
			}
			_, _ = io.Copy(io.Discard, response.Body)
			response.Body.Close()
			assert.Equal(b, http.StatusOK, response.StatusCode)
		}
	})
	b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "requests/s")
}
