package egress

import (
	"bufio"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/oauth2"
)

// provider is an OAuth 2 provider and its API. A refresh token works once.
type provider struct {
	clientSecret string

	mu                       sync.Mutex
	challenge, code, refresh string
	accessTokens, issued     []string
	seconds                  int // The lifetime that is reported for new tokens.
}

func (p *provider) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch req.URL.Path {
	case "/authorize":
		p.challenge, p.code = req.FormValue("code_challenge"), rand.Text()
		http.Redirect(w, req, req.FormValue("redirect_uri")+"?"+url.Values{"code": {p.code}, "state": {req.FormValue("state")}}.Encode(), http.StatusFound)
	case "/token":
		w.Header().Set("Content-Type", "application/json")
		_, secret, _ := req.BasicAuth()
		signsIn := req.FormValue("code") == p.code && oauth2.S256ChallengeFromVerifier(req.FormValue("code_verifier")) == p.challenge
		if secret != p.clientSecret || !signsIn && (p.refresh == "" || req.FormValue("refresh_token") != p.refresh) {
			w.WriteHeader(http.StatusBadRequest)
			fmt.Fprint(w, `{"error":"invalid_grant"}`)
			return
		}
		access := rand.Text()
		p.refresh = rand.Text()
		p.accessTokens, p.issued = append(p.accessTokens, access), append(p.issued, access, p.refresh)
		_ = json.NewEncoder(w).Encode(map[string]any{"token_type": "Bearer", "access_token": access, "refresh_token": p.refresh, "expires_in": p.seconds})
	default:
		token := strings.TrimPrefix(req.Header.Get("Authorization"), "Bearer ")
		if p.seconds > 2 && slices.Index(p.accessTokens, token) >= 2 {
			fmt.Fprintf(w, "refreshed twice to %s ", token)
		} else if len(p.accessTokens) >= 2 {
			p.seconds = 3600 // Later tokens last long enough not to expire during the test.
		}
	}
}

func TestOAuthTokensAreRefreshedAndInjected(t *testing.T) {
	r := shared(t)
	p := &provider{clientSecret: rand.Text(), seconds: 2}
	h := r.site(p)
	// The person's browser is on this machine, where the hosts' names do not resolve.
	consent := httptest.NewServer(p)
	defer consent.Close()

	connect := r.Command(r.ctx, "secret", "connect", h.secretName(), "--host", h.name, "--no-browser", "--client-id", "tests", "--client-secret-stdin",
		"--auth-url", consent.URL+"/authorize", "--token-url", h.url("/token"))
	connect.Stdin = strings.NewReader(p.clientSecret)
	stderr, err := connect.StderrPipe()
	require.NoError(t, err)
	require.NoError(t, connect.Start())
	var said string
	for lines := bufio.NewScanner(stderr); lines.Scan(); said += lines.Text() + "\n" {
		if strings.HasPrefix(lines.Text(), consent.URL) {
			page, err := consent.Client().Get(lines.Text())
			require.NoError(t, err)
			_, _ = io.Copy(io.Discard, page.Body)
			require.NoError(t, page.Body.Close())
		}
	}
	require.NoError(t, connect.Wait(), said)

	r.create("--secret", h.secretName()).await(h.bearerScript(), "refreshed twice to "+strings.Repeat("*", len(rand.Text()))+" 200")
	p.mu.Lock()
	secretValues := append(slices.Clone(p.issued), p.clientSecret, p.code)
	p.mu.Unlock()
	assert.Empty(t, r.filesWith(secretValues, r.records()...))
}
