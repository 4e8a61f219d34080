//go:build long

// Package vault tests a change of vaults on a real stack, from the local plugin to
// a real HashiCorp Vault. Every server is the test's own, on loopback.
package vault

import (
	"bufio"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/e2e/site"
	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/testbed"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	token    = "the-token-that-moves"
	ballast  = 30
	halfway  = ballast / 2
	testTime = 10 * time.Minute
)

type rig struct {
	*stack.Stack
	t   *testing.T
	ctx context.Context
}

func TestMigratingLosesNothing(t *testing.T) {
	provider := testbed.OAuth(t)
	r := start(t, provider)
	r.feed(token+"\r\n", "secret", "set", "TOKEN", "--host", "api.test")
	for i := range ballast {
		_, err := r.Secrets.SetSecret(r.ctx, &coppicev1.SetSecretRequest{
			Secret: &coppicev1.Secret{Name: fmt.Sprint("BALLAST_", i), Bindings: []*coppicev1.Binding{{Host: "api.test"}}},
			Value:  fmt.Append(nil, "ballast-", i),
		})
		require.NoError(t, err)
	}
	r.connect("SIGNED_IN", provider)
	r.coppice("create", "--name", "sleeper", "--secret", "TOKEN", "--secret", "SIGNED_IN")
	process := r.coppice("exec", "-d", "sleeper", "--", "sleep", "infinity")
	r.coppice("exec", "sleeper", "--", "sh", "-c", "echo kept > note")
	r.requireSends("sleeper", "TOKEN", token)
	r.coppice("suspend", "sleeper")

	t.Log("the operator names both vaults")
	hashicorp := testbed.Vault(t)
	stalled := stallAfter(t, hashicorp, halfway)
	r.Settings["credentials.vault"] = map[string]any{"name": "hashicorp", "settings": hashicorp}
	r.Settings["credentials.previous_vault.name"] = "local"
	require.NoError(t, r.Down())
	require.NoError(t, r.Up())
	r.coppice("create", "--name", "runner", "--secret", "TOKEN")

	t.Log("the migration is killed halfway")
	// A kill while a provider's answer is on its way would lose a token.
	provider.Unavailable.Store(true)
	require.NoError(t, stack.Eventually(r.ctx, time.Minute, func() error {
		if list := r.coppice("secret", "ls"); !strings.Contains(list, "status 503") {
			return fmt.Errorf("no refresh has failed:\n%s", list)
		}
		return nil
	}))
	first := r.Command(r.ctx, "vault", "migrate")
	require.NoError(t, first.Start())
	require.NoError(t, stack.Eventually(r.ctx, time.Minute, stalled.reached))
	r.requireSends("runner", "TOKEN", token)
	require.NoError(t, first.Process.Kill())
	require.Error(t, first.Wait())
	require.NoError(t, r.Signal(r.ctx, "credentials", syscall.SIGKILL))
	stalled.over.Store(true)
	provider.Unavailable.Store(false)

	var result struct{ Secrets, Keys struct{ Total, Moved int } }
	require.NoError(t, json.Unmarshal([]byte(r.coppice("vault", "migrate", "--json")), &result))
	require.Equal(t, ballast+4, result.Secrets.Total, "with TOKEN, SIGNED_IN, the certificate authority and the audit key")
	require.Positive(t, result.Secrets.Moved)
	require.LessOrEqual(t, result.Secrets.Moved, result.Secrets.Total-halfway)
	require.GreaterOrEqual(t, result.Keys.Moved, 2, "one in Redis, and the bucket's")
	require.Contains(t, r.coppice("vault", "migrate"), "0 and 0 were moved")
	r.requireSends("runner", "TOKEN", token)
	r.coppice("rm", "runner")

	t.Log("the old vault is deleted")
	require.NoError(t, r.Down())
	old := filepath.Join(r.DataDir, "state", "credentials", "vault-local")
	require.DirExists(t, old)
	require.NoError(t, os.RemoveAll(old))
	delete(r.Settings, "credentials.previous_vault.name")
	require.NoError(t, r.Up())

	r.coppice("restore", "sleeper")
	require.Contains(t, r.coppice("ps", "sleeper"), process)
	require.Equal(t, "kept", r.coppice("exec", "sleeper", "--", "cat", "note"))
	r.requireSends("sleeper", "TOKEN", token)
	r.coppice("update", "sleeper", "--secret", "BALLAST_29")
	r.requireSends("sleeper", "BALLAST_29", "ballast-29")
	// A token from after the restart shows that the refresh token came along.
	before := provider.Issued()
	require.NoError(t, stack.Eventually(r.ctx, time.Minute, func() error {
		sent, err := r.sent("sleeper", "SIGNED_IN")
		for number := before + 1; number <= provider.Issued(); number++ {
			if sent == digest(fmt.Sprint("access-token-", number)) {
				return nil
			}
		}
		return fmt.Errorf("no fresh access token was sent: %q, %w", sent, err)
	}))

	shown := r.coppice("secret", "ls") + r.coppice("secret", "ls", "--json") + r.coppice("audit") + r.Logs(1<<20)
	for _, value := range []string{token, "ballast-", "access-token", "refresh-token", provider.ClientSecret, hashicorp["token"].(string)} {
		require.NotContains(t, shown, value)
	}
	require.Contains(t, r.coppice("audit", "sleeper", "--secret", "TOKEN", "--verdict", "allow", "--since", "1h"), "GET api.test:443/")
}

// start brings up a stack that reaches the provider, and api.test, which answers
// with a digest of the bearer token that it got.
func start(t *testing.T, provider *testbed.OAuthProvider, others ...*site.Site) *rig {
	api, err := site.Serve("api.test", t.TempDir(), http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, digest(strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")))
	}))
	require.NoError(t, err)
	t.Cleanup(func() { _ = api.Close() })
	options := stack.Options{
		Flags:    []string{"--egress-resolve", provider.Resolve, "--egress-ca", provider.CAFile},
		Settings: map[string]any{"node.pool_size": 0},
	}
	for _, host := range append(others, api) {
		host.Connect(&options)
	}
	s, err := stack.Start(options)
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(context.Background(), stack.Scaled(testTime))
	t.Cleanup(func() {
		if cancel(); t.Failed() {
			t.Log(s.Logs(10))
		}
		require.NoError(t, s.Close())
	})
	return &rig{Stack: s, t: t, ctx: ctx}
}

func digest(text string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(text))) }

func (r *rig) coppice(args ...string) string {
	r.t.Helper()
	output, err := r.Coppice(r.ctx, args...)
	require.NoError(r.t, err)
	return output
}

func (r *rig) feed(stdin string, args ...string) {
	r.t.Helper()
	cmd := r.Command(r.ctx, args...)
	cmd.Stdin = strings.NewReader(stdin)
	output, err := cmd.CombinedOutput()
	require.NoError(r.t, err, "%s", output)
}

// connect runs `coppice secret connect`, and plays the person's browser.
func (r *rig) connect(name string, p *testbed.OAuthProvider) {
	cmd := r.Command(r.ctx, "secret", "connect", name, "--host", "api.test", "--no-browser",
		"--auth-url", p.AuthURL, "--token-url", p.TokenURL, "--client-id", p.ClientID, "--client-secret-stdin")
	cmd.Stdin = strings.NewReader(p.ClientSecret + "\n")
	stderr, err := cmd.StderrPipe()
	require.NoError(r.t, err)
	require.NoError(r.t, cmd.Start())
	var said []string
	for lines := bufio.NewScanner(stderr); lines.Scan(); {
		if said = append(said, lines.Text()); !strings.HasPrefix(lines.Text(), p.AuthURL) {
			continue
		}
		link, err := url.Parse(lines.Text())
		require.NoError(r.t, err)
		forged := link.Query().Get("redirect_uri") + "?code=forged&state=guessed"
		for _, visit := range []struct {
			url    string
			status int
		}{{forged, http.StatusBadRequest}, {link.String(), http.StatusOK}} {
			response, err := p.Client().Get(visit.url)
			require.NoError(r.t, err)
			require.NoError(r.t, response.Body.Close())
			require.Equal(r.t, visit.status, response.StatusCode)
		}
	}
	require.NoError(r.t, cmd.Wait(), said)
}

// sent is the digest of what api.test gets for a secret's placeholder.
func (r *rig) sent(session, secret string) (string, error) {
	return r.Coppice(r.ctx, "exec", session, "--", "sh", "-c", `curl -sS -H "Authorization: Bearer $`+secret+`" https://api.test/`)
}

func (r *rig) requireSends(session, secret, value string) {
	r.t.Helper()
	require.NoError(r.t, stack.Eventually(r.ctx, time.Minute, func() error {
		if sent, err := r.sent(session, secret); sent != digest(value) {
			return fmt.Errorf("%s did not send %s: %q, %w", session, secret, sent, err)
		}
		return nil
	}))
}

// stall is a proxy in front of Vault that accepts only a set number of secrets until it is released.
type stall struct {
	limit      int64
	written    atomic.Int64
	held, over atomic.Bool
}

// stallAfter puts a stall's address in the plugin's settings.
func stallAfter(t *testing.T, settings map[string]any, limit int64) *stall {
	target, err := url.Parse(settings["address"].(string))
	require.NoError(t, err)
	s, proxy := &stall{limit: limit}, httputil.NewSingleHostReverseProxy(target)
	// Refreshes rewrite their secret, which counts once.
	var seen sync.Map
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method != http.MethodGet && strings.HasPrefix(r.URL.Path, "/v1/secret/data/") && !s.over.Load() {
			if _, again := seen.Load(r.URL.Path); !again && s.written.Add(1) > s.limit {
				s.held.Store(true)
				_, _ = io.Copy(io.Discard, r.Body)
				<-r.Context().Done()
				return
			}
			seen.Store(r.URL.Path, true)
		}
		proxy.ServeHTTP(w, r)
	}))
	t.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
	})
	settings["address"] = server.URL
	return s
}

func (s *stall) reached() error {
	if !s.held.Load() {
		return fmt.Errorf("only %d secrets were written", s.written.Load())
	}
	return nil
}
