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

// OAuthProvider is a strict OAuth 2 provider on loopback. It signs in whoever
// asks, demands PKCE, and revokes everything if a refresh token is used twice.
// Its access tokens are access-token-1, access-token-2 and so on.
type OAuthProvider struct {
	*httptest.Server
	// AuthURL is for Client. TokenURL needs Resolve and CAFile in the gateway's settings.
	AuthURL, TokenURL, Resolve, CAFile string
	ClientID, ClientSecret             string
	// Away makes the token endpoint fail, and spend nothing.
	Away atomic.Bool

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

// Revoke ends the sign-in.
func (p *OAuthProvider) Revoke() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.refreshToken = ""
}

func (p *OAuthProvider) authorize(w http.ResponseWriter, r *http.Request) {
	p.mu.Lock()
	defer p.mu.Unlock()
	code, asked := rand.Text(), r.URL.Query()
	p.codes[code] = asked
	http.Redirect(w, r, asked.Get("redirect_uri")+"?"+url.Values{"code": {code}, "state": {asked.Get("state")}}.Encode(), http.StatusFound)
}

func (p *OAuthProvider) token(w http.ResponseWriter, r *http.Request) {
	p.mu.Lock()
	defer p.mu.Unlock()
	answer := func(status int, body map[string]any) {
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(status)
		_ = json.NewEncoder(w).Encode(body)
	}
	if p.Away.Load() {
		answer(http.StatusServiceUnavailable, nil)
		return
	}
	id, secret, _ := r.BasicAuth()
	if id+r.FormValue("client_id") != p.ClientID || secret+r.FormValue("client_secret") != p.ClientSecret {
		answer(http.StatusUnauthorized, map[string]any{"error": "invalid_client", "error_description": r.Form.Encode()})
		return
	}
	if !p.grants(r) {
		answer(http.StatusBadRequest, map[string]any{"error": "invalid_grant", "error_description": r.Form.Encode()})
		return
	}
	p.issued++
	p.refreshToken = "refresh-token-" + rand.Text()
	answer(http.StatusOK, map[string]any{
		"access_token": fmt.Sprint("access-token-", p.issued), "token_type": "Bearer", "expires_in": 2, "refresh_token": p.refreshToken,
	})
}

func (p *OAuthProvider) grants(r *http.Request) bool {
	if r.FormValue("grant_type") == "refresh_token" {
		expected := p.refreshToken
		p.refreshToken = ""
		return expected != "" && r.FormValue("refresh_token") == expected
	}
	asked, digest := p.codes[r.FormValue("code")], sha256.Sum256([]byte(r.FormValue("code_verifier")))
	delete(p.codes, r.FormValue("code"))
	return asked.Get("code_challenge_method") == "S256" && asked.Get("code_challenge") == base64.RawURLEncoding.EncodeToString(digest[:]) &&
		asked.Get("redirect_uri") == r.FormValue("redirect_uri")
}
