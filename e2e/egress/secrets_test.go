package egress

import (
	"crypto/rand"
	"crypto/tls"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/e2e/stack"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// valueThatNeedsEscaping has characters that every encoding must escape.
func valueThatNeedsEscaping() string { return rand.Text() + ` /+&="é` + rand.Text() }

// recordingSite is a site that records the requests that it receives, and echoes nothing.
type recordingSite struct {
	*host
	mu       sync.Mutex
	requests []*http.Request
}

func (r *rig) recordingSite() *recordingSite {
	w := &recordingSite{}
	w.host = r.site(w)
	return w
}

func (w *recordingSite) ServeHTTP(out http.ResponseWriter, req *http.Request) {
	_ = req.ParseMultipartForm(1 << 20)
	body, _ := io.ReadAll(req.Body)
	kept := req.Clone(req.Context())
	kept.Body = io.NopCloser(strings.NewReader(string(body)))
	w.mu.Lock()
	w.requests = append(w.requests, kept)
	w.mu.Unlock()
	if to := req.FormValue("redirect"); to != "" {
		http.Redirect(out, req, to, http.StatusTemporaryRedirect)
	}
}

// take returns the requests since the last call.
func (w *recordingSite) take() []*http.Request {
	w.mu.Lock()
	defer w.mu.Unlock()
	taken := w.requests
	w.requests = nil
	return taken
}

// curl has a session send one request, and returns it as it arrived. $SECRET is the
// placeholder of the site's secret.
func (w *recordingSite) curl(s session, args string) *http.Request {
	s.t.Helper()
	s.sh(fmt.Sprintf("SECRET=$%s; curl -sS --fail-with-body %s", w.secretName(), args))
	requests := w.take()
	require.Len(s.t, requests, 1, args)
	return requests[0]
}

// bearer is the token that arrives when a session sends its placeholder as one.
func (w *recordingSite) bearer(s session) string {
	s.t.Helper()
	return strings.TrimPrefix(w.curl(s, `-H "Authorization: Bearer $SECRET" `+w.url("/")).Header.Get("Authorization"), "Bearer ")
}

// awaitBearer waits for a change to reach a session.
func (w *recordingSite) awaitBearer(s session, want string) {
	s.t.Helper()
	require.NoError(s.t, stack.Eventually(s.ctx, eventuallyTimeout, func() error {
		s.try(w.bearerScript())
		if !slices.ContainsFunc(w.take(), func(req *http.Request) bool { return req.Header.Get("Authorization") == "Bearer "+want }) {
			return fmt.Errorf("%s did not arrive", want)
		}
		return nil
	}))
}

// bearerScript sends the placeholder, and prints the response and its status.
func (h *host) bearerScript() string {
	return fmt.Sprintf(`curl -sS -w '%%{http_code}' -H "Authorization: Bearer $%s" %s`, h.secretName(), h.url("/"))
}

// bind sets a host's secret through the API. Bindings are to that host.
func (r *rig) bind(h *host, value string, secret *v1.Secret) {
	r.t.Helper()
	if secret.Name = h.secretName(); len(secret.GetBindings()) == 0 {
		secret.Bindings = []*v1.Binding{{}}
	}
	for _, binding := range secret.GetBindings() {
		binding.Host = h.name
	}
	_, err := r.Secrets.SetSecret(r.ctx, &v1.SetSecretRequest{Secret: secret, Value: []byte(value)})
	require.NoError(r.t, err)
}

func everyPosition() *v1.Secret {
	return &v1.Secret{Bindings: []*v1.Binding{
		{Position: &v1.Binding_Header{Header: "X-Key"}}, {Position: &v1.Binding_BasicAuth{BasicAuth: true}},
		{Position: &v1.Binding_QueryParameter{QueryParameter: "key"}}, {Position: &v1.Binding_FormField{FormField: "password"}},
	}}
}

func TestASecretArrivesAtEveryPosition(t *testing.T) {
	r := shared(t)
	w, value := r.recordingSite(), valueThatNeedsEscaping()
	r.bind(w.host, value, everyPosition())
	s := r.create("--secret", w.secretName())
	placeholder := s.sh("echo $" + w.secretName())
	assert.Regexp(t, `^coppice_\w{32}$`, placeholder)

	for _, version := range []string{"--http1.1 ", "--http2 "} {
		req := w.curl(s, version+`-H "X-Key: token $SECRET" -u "me:$SECRET" -d "comment=$SECRET&password=$SECRET" `+w.url("/?key=$SECRET"))
		_, password, _ := req.BasicAuth()
		assert.Equal(t, []string{"token " + value, value, value, value, placeholder},
			[]string{req.Header.Get("X-Key"), password, req.FormValue("key"), req.FormValue("password"), req.FormValue("comment")})

		req = w.curl(s, version+`-F "comment=$SECRET" -F "password=$SECRET" `+w.url("/"))
		assert.Equal(t, map[string][]string{"comment": {placeholder}, "password": {value}}, req.MultipartForm.Value)
	}
}

func TestAPlaceholderIsNotReplacedOutsideItsBindings(t *testing.T) {
	r := shared(t)
	w, other, value := r.recordingSite(), r.recordingSite(), rand.Text()
	r.bind(w.host, value, &v1.Secret{Bindings: []*v1.Binding{{Methods: []string{"GET", "POST"}, Paths: []string{"/v1/*"}}}})
	s := r.create("--secret", w.secretName(), "--allow", w.name, "--allow", w.name+":8443", "--allow", other.name)
	placeholder := s.sh("echo $" + w.secretName())
	const send = `-H "Authorization: $SECRET" `

	req := w.curl(s, send+`-H "X-Other: $SECRET" --json "$SECRET" `+w.url("/v1/$SECRET?key=$SECRET"))
	body, _ := io.ReadAll(req.Body)
	assert.Equal(t, []string{value, placeholder, placeholder, "/v1/" + placeholder + "?key=" + placeholder},
		[]string{req.Header.Get("Authorization"), req.Header.Get("X-Other"), string(body), req.RequestURI})

	for _, target := range []string{
		"http://" + w.name + "/v1/a", w.url(":8443/v1/a"), w.url("/v2/a"), "--path-as-is " + w.url("/v1/../admin"),
		"-X DELETE " + w.url("/v1/a"), "-X TRACE " + w.url("/v1/a"),
	} {
		assert.Equal(t, placeholder, w.curl(s, send+target).Header.Get("Authorization"), target)
	}

	req = w.curl(s, send+"--location-trusted "+w.url("/v1/a?redirect="+other.url("/v1/a")))
	assert.Equal(t, value, req.Header.Get("Authorization"))
	redirected := other.take()
	require.Len(t, redirected, 1)
	assert.Equal(t, placeholder, redirected[0].Header.Get("Authorization"))
}

func TestAnUnverifiedHostGetsNoSecret(t *testing.T) {
	r := shared(t)
	w := &recordingSite{host: r.host()}
	impostor := &httptest.Server{Listener: w.listeners[443], Config: &http.Server{Handler: w, ErrorLog: log.New(io.Discard, "", 0)}, TLS: &tls.Config{}}
	impostor.StartTLS()
	defer impostor.Close()
	r.setSecret(w.secretName(), rand.Text(), "--host", w.name)
	assert.Regexp(t, `certificate.*\s502$`, r.create("--secret", w.secretName()).sh(w.bearerScript()))
	assert.Empty(t, w.take())
}

func TestGitClonesAndPushesWithBasicAuth(t *testing.T) {
	r := shared(t)
	token := rand.Text()
	handler, repository := r.gitServer(token)
	h := r.site(handler)
	r.setSecret(h.secretName(), token+"\n", "--host", h.name)
	s := r.create("--secret", h.secretName())
	// The file is large enough for git to send in chunks.
	output := s.sh(fmt.Sprintf(`export GIT_TRACE_CURL=$HOME/trace GIT_TRACE_REDACT=0 GIT_TRACE_CURL_NO_DATA=1
		url=https://agent:$%s@%s/repo.git
		git clone -q $url one 2>/dev/null; cd one
		head -c 3M /dev/urandom >data; git add data
		git -c user.name=Agent -c user.email=agent@example.test commit -qm Data
		git push -q origin HEAD:main
		git clone -q $url ../two; cmp data ../two/data
		git rev-parse HEAD; cat .git/config ~/trace`, h.secretName(), h.name))
	pushed, err := exec.CommandContext(r.ctx, "git", "-C", repository, "rev-parse", "main").Output()
	require.NoError(t, err)
	assert.Contains(t, output, string(pushed))
	assert.NotContains(t, output, token)
}

func TestRotationAndRevocationReachARunningSession(t *testing.T) {
	r := shared(t)
	w, first, second := r.recordingSite(), rand.Text(), rand.Text()
	r.setSecret(w.secretName(), first, "--host", w.name)
	s := r.create("--secret", w.secretName(), "--allow", w.name)
	granted := r.create("--secret", w.secretName())
	assert.Equal(t, first, w.bearer(granted))
	r.setSecret(w.secretName(), second, "--host", w.name)
	w.awaitBearer(s, second)

	_, err := r.Secrets.DeleteSecret(r.ctx, &v1.DeleteSecretRequest{Name: w.secretName()})
	require.NoError(t, err)
	w.awaitBearer(s, s.sh("echo $"+w.secretName()))
	granted.await(w.bearerScript()+" --fail-with-body || echo refused", "refused")
}

func TestAnExpiredSecretIsRefused(t *testing.T) {
	r := shared(t)
	w, value := r.recordingSite(), rand.Text()
	r.bind(w.host, value, &v1.Secret{ExpireTime: timestamppb.New(time.Now().Add(time.Hour))})
	s := r.create("--secret", w.secretName(), "--allow", w.name)
	assert.Equal(t, value, w.bearer(s))
	r.bind(w.host, value, &v1.Secret{ExpireTime: timestamppb.New(time.Now().Add(stack.Scaled(3 * time.Second)))})
	s.await(w.bearerScript(), "secret-expired")
	w.take()
	assert.Regexp(t, w.secretName()+` expired at .*\s403$`, s.sh(w.bearerScript()))
	assert.Empty(t, w.take())
}

func TestARateLimitIsSharedBySessions(t *testing.T) {
	r := shared(t)
	w, value := r.recordingSite(), rand.Text()
	r.bind(w.host, value, &v1.Secret{RateLimit: &v1.RateLimit{Uses: 2, Period: durationpb.New(24 * time.Hour)}})
	one, two := r.create("--secret", w.secretName()), r.create("--secret", w.secretName())
	assert.Equal(t, value, w.bearer(one))
	assert.Equal(t, value, w.bearer(two))
	assert.Regexp(t, `may be used 2 times.*\s429$`, one.sh(w.bearerScript()))
	assert.Empty(t, w.take())
	w.curl(one, w.url("/without-the-secret"))
}

func TestTheNearestScopeWins(t *testing.T) {
	r := shared(t)
	w := r.recordingSite()
	r.bind(w.host, "the organisation's", &v1.Secret{})
	s := r.create("--secret", w.secretName(), "--project", "shop", "--for-user", "ada")
	stranger := r.create("--secret", w.secretName(), "--project", "blog", "--for-user", "bob")
	assert.Equal(t, "the organisation's", w.bearer(s))
	for _, scope := range []string{"project:shop", "user:ada", "session:" + s.id} {
		r.setSecret(w.secretName(), "of "+scope, "--host", w.name, "--scope", scope)
		w.awaitBearer(s, "of "+scope)
	}
	assert.Equal(t, "of session:"+s.id, w.bearer(s.fork()))
	assert.Equal(t, "the organisation's", w.bearer(stranger))
}

func TestAPlaceholderWorksOnlyInItsSessionAndForks(t *testing.T) {
	r := shared(t)
	w, value := r.recordingSite(), rand.Text()
	r.setSecret(w.secretName(), value, "--host", w.name)
	parent := r.create("--secret", w.secretName(), "--allow", w.name)
	placeholder := parent.sh("echo $" + w.secretName())
	sent := func(s session) string {
		return w.curl(s, "-H 'Authorization: "+placeholder+"' "+w.url("/")).Header.Get("Authorization")
	}
	child := parent.fork()
	assert.Equal(t, value, sent(child))
	assert.Equal(t, placeholder, sent(r.create("--allow", w.name)))
	assert.Equal(t, placeholder, sent(r.create("--secret", w.secretName())))

	r.coppice("update", child.id, "--remove-secret", w.secretName())
	assert.Equal(t, placeholder, sent(child))
	assert.Equal(t, value, sent(parent))
}

func TestTheFirstRequestAfterARestoreIsInjected(t *testing.T) {
	r := exclusive(t)
	w, value := r.recordingSite(), rand.Text()
	r.setSecret(w.secretName(), value, "--host", w.name)
	s := r.create("--secret", w.secretName())
	assert.Equal(t, value, w.bearer(s))
	r.coppice("suspend", s.id)
	// This simulates another node: there is no local snapshot, and the gateway has no state.
	require.NoError(t, os.RemoveAll(r.Volume("snapshots", s.id)))
	r.restart("gateway")
	r.coppice("restore", s.id)
	assert.Equal(t, value, w.bearer(s))

	r.restart("credentials")
	w.awaitBearer(s, value)
}
