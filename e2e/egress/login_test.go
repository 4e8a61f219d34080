package egress

import (
	"crypto/rand"
	"fmt"
	"net/http"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/coder/websocket"
	"github.com/pquerna/otp/totp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// loginSite is a login page on one host, which asks for a password and then a one-time code, and
// an application on another. Each cookie works once, and is then renewed.
type loginSite struct {
	login, app     *host
	password, seed string

	mu     sync.Mutex
	valid  map[string]string // The name of each valid cookie.
	issued []string
}

func (r *rig) loginSite() *loginSite {
	b := &loginSite{password: valueThatNeedsEscaping(), seed: rand.Text() + "AAAAAA", valid: map[string]string{}}
	login, app := http.NewServeMux(), http.NewServeMux()
	b.login, b.app = r.site(login), r.site(app)
	page := func(w http.ResponseWriter, body string) {
		w.Header().Set("Content-Type", "text/html; charset=utf-8")
		fmt.Fprint(w, body)
	}
	login.HandleFunc("GET /login", func(w http.ResponseWriter, _ *http.Request) {
		page(w, `<form method=post>Password <input type=password name=password></form>`)
	})
	login.HandleFunc("POST /login", func(w http.ResponseWriter, req *http.Request) {
		if req.PostFormValue("password") != b.password {
			page(w, "Wrong password")
			return
		}
		b.setCookie(w, "step")
		page(w, `<form method=post action=/code enctype=multipart/form-data>Code <input name=code></form>`)
	})
	login.HandleFunc("POST /code", func(w http.ResponseWriter, req *http.Request) {
		if !b.hasCookie(req, "step") || !totp.Validate(req.PostFormValue("code"), b.seed) {
			page(w, "Wrong code")
			return
		}
		http.Redirect(w, req, b.app.url("/enter"), http.StatusSeeOther)
	})
	app.HandleFunc("/enter", func(w http.ResponseWriter, req *http.Request) {
		b.setCookie(w, "sid")
		http.Redirect(w, req, "/account", http.StatusSeeOther)
	})
	app.HandleFunc("/account", func(w http.ResponseWriter, req *http.Request) {
		if w.Header().Set("Cache-Control", "no-store"); !b.hasCookie(req, "sid") {
			page(w, "Signed out")
			return
		}
		page(w, "Welcome, "+b.setCookie(w, "sid")+".")
	})
	app.HandleFunc("/socket", func(w http.ResponseWriter, req *http.Request) {
		conn, err := websocket.Accept(w, req, &websocket.AcceptOptions{CompressionMode: websocket.CompressionContextTakeover, CompressionThreshold: 1})
		if err != nil {
			return
		}
		defer func() { _ = conn.Close(websocket.StatusNormalClosure, "") }()
		message, err := conn.Writer(req.Context(), websocket.MessageText)
		if err != nil {
			return
		}
		for _, char := range req.Header.Get("Cookie") { // Each character is a WebSocket fragment of its own.
			fmt.Fprint(message, string(char))
		}
		_ = message.Close()
	})

	r.bind(b.login, b.password, &v1.Secret{Bindings: []*v1.Binding{{Paths: []string{"/login"}, Position: &v1.Binding_FormField{FormField: "password"}}}})
	r.setSecret(b.login.secretName()+"_CODE", b.seed, "--host", b.login.name, "--path", "/code", "--form-field", "code", "--totp")
	return b
}

func (b *loginSite) setCookie(w http.ResponseWriter, name string) string {
	b.mu.Lock()
	defer b.mu.Unlock()
	value := rand.Text()
	b.valid[value], b.issued = name, append(b.issued, value)
	http.SetCookie(w, &http.Cookie{Name: name, Value: value, Path: "/", Secure: true, HttpOnly: true, MaxAge: 3600})
	return value
}

func (b *loginSite) hasCookie(req *http.Request, name string) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	cookie, err := req.Cookie(name)
	if err != nil || b.valid[cookie.Value] != name {
		return false
	}
	delete(b.valid, cookie.Value)
	return true
}

// secretValues returns the values that must never enter the sandbox.
func (b *loginSite) secretValues() []string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return append(append(unescapedParts(b.password), b.seed), b.issued...)
}

func (b *loginSite) flags() []string {
	return []string{"--secret", b.login.secretName(), "--secret", b.login.secretName() + "_CODE", "--allow", b.login.name, "--allow", b.app.name}
}

var welcome = "Welcome, " + strings.Repeat("*", len(rand.Text())) + "."

func TestALoginLastsUntilItsSecretIsDeleted(t *testing.T) {
	r := exclusive(t)
	b := r.loginSite()
	s := r.create(b.flags()...)
	const curl = "curl -sSL -b jar -c jar "
	s.sh(fmt.Sprintf(curl+"-d password=$%s %s", b.login.secretName(), b.login.url("/login")))
	require.Equal(t, welcome, s.sh(fmt.Sprintf(curl+"-F code=$%s_CODE %s", b.login.secretName(), b.login.url("/code"))))
	account := curl + b.app.url("/account")

	r.coppice("suspend", s.id)
	require.NoError(t, os.RemoveAll(r.Volume("snapshots", s.id)))
	r.coppice("restore", s.id)
	assert.Equal(t, welcome, s.sh(account))
	r.restart("gateway")
	s.await(account, welcome)
	fork := s.fork()
	assert.Equal(t, welcome, fork.sh(account))
	assert.Equal(t, welcome, fork.sh(account))

	jar := fork.sh("cat jar")
	for _, value := range b.secretValues() {
		assert.NotContains(t, jar, value)
	}
	stranger := r.create(b.flags()...)
	stranger.write("jar", jar+"\n")
	assert.Equal(t, "Signed out", stranger.sh(account))

	_, err := r.Secrets.DeleteSecret(r.ctx, &v1.DeleteSecretRequest{Name: b.login.secretName()})
	require.NoError(t, err)
	fork.await(account, "Signed out")
}
