package testbed

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
)

// OAuthProvider is a strict OAuth 2 provider on loopback. It signs in any user, requires PKCE, and
// revokes the grant if a refresh token is used twice. Its access tokens are access-token-1,
// access-token-2 and so on.
type OAuthProvider struct {
	*httptest.Server
	// AuthURL is for Client. TokenURL needs Resolve and CAFile in the gateway's settings.
	AuthURL, TokenURL, Resolve, CAFile string
	ClientID, ClientSecret             string
	// Unavailable makes the token endpoint fail without consuming codes or refresh tokens.
	Unavailable atomic.Bool

	mu           sync.Mutex
	codes        map[string]url.Values
	issued       int
	refreshToken string
}

// OAuth starts a provider whose access tokens last for two seconds.
func OAuth(t testing.TB) *OAuthProvider {
	t.Helper()
	p := &OAuthProvider{ClientID: "app", ClientSecret: rand.Text(), codes: map[string]url.Values{}}
	mux := http.NewServeMux()
	mux.HandleFunc("GET /authorize", p.authorize)
	mux.HandleFunc("POST /token", p.token)
	mux.Handle("POST /moved", http.RedirectHandler("/token", http.StatusTemporaryRedirect))
	p.Server = httptest.NewTLSServer(mux)
	t.Cleanup(p.Close)

	name := p.Certificate().DNSNames[0]
	p.AuthURL, p.TokenURL, p.Resolve = p.URL+"/authorize", "https://"+name+"/token", name+":443="+p.Listener.Addr().String()
	p.CAFile = filepath.Join(Dir(t), "ca.pem")
	require.NoError(t, os.WriteFile(p.CAFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: p.Certificate().Raw}), 0o644))
	return p
}

// Issued counts the access tokens so far.
func (p *OAuthProvider) Issued() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.issued
}

// Revoke invalidates the refresh token.
func (p *OAuthProvider) Revoke() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.refreshToken = ""
}

func (p *OAuthProvider) authorize(w http.ResponseWriter, r *http.Request) {
	p.mu.Lock()
	defer p.mu.Unlock()
	code, query := rand.Text(), r.URL.Query()
	p.codes[code] = query
	http.Redirect(w, r, query.Get("redirect_uri")+"?"+url.Values{"code": {code}, "state": {query.Get("state")}}.Encode(), http.StatusFound)
}

func (p *OAuthProvider) token(w http.ResponseWriter, r *http.Request) {
	p.mu.Lock()
	defer p.mu.Unlock()
	respond := func(status int, body map[string]any) {
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(status)
		_ = json.NewEncoder(w).Encode(body)
	}
	if p.Unavailable.Load() {
		respond(http.StatusServiceUnavailable, nil)
		return
	}
	id, secret, _ := r.BasicAuth()
	if id+r.FormValue("client_id") != p.ClientID || secret+r.FormValue("client_secret") != p.ClientSecret {
		respond(http.StatusUnauthorized, map[string]any{"error": "invalid_client", "error_description": r.Form.Encode()})
		return
	}
	if !p.validGrant(r) {
		respond(http.StatusBadRequest, map[string]any{"error": "invalid_grant", "error_description": r.Form.Encode()})
		return
	}
	p.issued++
	p.refreshToken = "refresh-token-" + rand.Text()
	respond(http.StatusOK, map[string]any{
		"access_token": fmt.Sprint("access-token-", p.issued), "token_type": "Bearer", "expires_in": 2, "refresh_token": p.refreshToken,
	})
}

func (p *OAuthProvider) validGrant(r *http.Request) bool {
	if r.FormValue("grant_type") == "refresh_token" {
		expected := p.refreshToken
		p.refreshToken = ""
		return expected != "" && r.FormValue("refresh_token") == expected
	}
	query, digest := p.codes[r.FormValue("code")], sha256.Sum256([]byte(r.FormValue("code_verifier")))
	delete(p.codes, r.FormValue("code"))
	return query.Get("code_challenge_method") == "S256" && query.Get("code_challenge") == base64.RawURLEncoding.EncodeToString(digest[:]) &&
		query.Get("redirect_uri") == r.FormValue("redirect_uri")
}
