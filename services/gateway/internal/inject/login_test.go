package inject

import (
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// logIn returns the cookie that the guest would send from then on.
func (r *rig) logIn(headers ...string) string {
	got, _ := r.response(form("user[password]="+token), 303, "", append([]string{"Set-Cookie", "sid=first-session"}, headers...)...)
	return got.Get("Set-Cookie")
}

// visit sends a cookie, and returns the one that the guest gets for another.
func (r *rig) visit(url, cookie string, headers ...string) string {
	got, _ := r.response(request("GET", url, "", "Cookie", cookie), 302, "", headers...)
	return got.Get("Set-Cookie")
}

func (r *rig) sent(url, cookie string) string {
	return r.prepared(request("GET", url, "", "Cookie", cookie)).Header.Get("Cookie")
}

func TestLoginCookiesAreHeld(t *testing.T) {
	r := granted(t, secret(value, inForm))
	assert.Equal(t, "before=not-a-login", r.visit("https://api.test/", "", "Set-Cookie", "before=not-a-login"))
	got, page := r.response(form("user[password]="+token), 200, "s:0123456789",
		"Set-Cookie", "sid=s%3A0123456789; Path=/; Secure; HttpOnly", "Set-Cookie", `json={"id":"0123"}`,
		"Set-Cookie", "lang=en", "Set-Cookie", "csrftoken=scripts-read-this")
	assert.Regexp(t, `^sid=coppice_\w{32}; Path=/; Secure; HttpOnly\njson=coppice_\w{32}\nlang=en\ncsrftoken=scripts-read-this$`, strings.Join(got["Set-Cookie"], "\n"))
	assert.Equal(t, "************", page)

	sid, _, _ := strings.Cut(got.Get("Set-Cookie"), ";")
	req := request("GET", "https://api.test/", "", "Cookie", "lang=en; "+sid, "Cookie", got["Set-Cookie"][1])
	exchange, err := r.Prepare(req)
	require.NoError(t, err)
	assert.Equal(t, []string{"lang=en; sid=s%3A0123456789", `json={"id":"0123"}`}, req.Header["Cookie"])
	assert.Equal(t, []string{"TOKEN"}, exchange.Secrets())
}

func TestCookiesGoBackOnlyWhereTheyCameFrom(t *testing.T) {
	r := granted(t, secret(value, inForm))
	cookie := r.logIn()
	for _, url := range []string{"http://api.test/", "https://api.test:8443/", "https://sub.api.test/", "https://other.test/"} {
		assert.Equal(t, cookie, r.sent(url, cookie), url)
	}
	assert.Equal(t, "x"+cookie, r.sent("https://api.test/", "x"+cookie))
	assert.Equal(t, cookie, r.prepared(request("TRACE", "https://api.test/", "", "Cookie", cookie)).Header.Get("Cookie"))
}

func TestCookiesNeedTheGrant(t *testing.T) {
	r := granted(t, secret(value, inForm))
	cookie := r.logIn()
	assert.Equal(t, "sid=first-session", r.grant(secret("rotated", inForm)).sent("https://api.test/", cookie))
	assert.Equal(t, cookie, r.grant().sent("https://api.test/", cookie))
	namesake := secret(value, inForm)
	namesake.Secret.Scope = &coppicev1.Scope{Within: &coppicev1.Scope_User{User: "other"}}
	assert.Equal(t, cookie, r.grant(namesake).sent("https://api.test/", cookie))
}

func TestTheHostsOfALoginGetOnlyNormalPaths(t *testing.T) {
	r := granted(t, secret(value, inForm))
	needsNormalPath := func(host string) bool {
		_, err := r.Prepare(request("GET", "https://"+host+"/a/..;/next", ""))
		return errors.Is(err, ErrNeedsNormalPath)
	}
	assert.True(t, needsNormalPath("api.test"))
	assert.False(t, needsNormalPath("shop.test"))
	r.logIn("Location", "https://shop.test/next")
	assert.True(t, needsNormalPath("shop.test"))
	assert.False(t, needsNormalPath("other.test"))
}

func TestRedirectsOfALogin(t *testing.T) {
	r := granted(t, secret(value, inForm))
	cookie := r.logIn("Location", "/step//next/")
	r.sent("https://api.test/step/next/", cookie) // This gets no answer, so the browser tries again.
	r.response(request("GET", "https://api.test/step/next/", "", "Cookie", cookie), 502, "")
	r.visit("https://api.test/step/next/", cookie, "Location", "https://app.test/callback?code=1")
	app := r.visit("https://app.test/callback?code=1", "", "Set-Cookie", "app=second-session")
	assert.NotContains(t, app, "second-session")
	assert.Equal(t, "app=second-session", r.sent("https://app.test/", app))

	r.visit("https://api.test/step/next/", cookie, "Location", "https://news.test/")
	r.visit("https://api.test/link", cookie, "Location", "https://news.test/")
	assert.Equal(t, "news=not-a-login", r.visit("https://news.test/", "", "Set-Cookie", "news=not-a-login"))
}

func TestCookiesFollowForksAndRestarts(t *testing.T) {
	notes := &sync.Map{}
	start := func(line ...string) *rig { return newRig(t, notes, line...).grant(secret(value, inForm)) }
	cookie := start("root").logIn()

	fork := start("grandchild", "child", "root")
	_, page := fork.response(request("GET", "https://api.test/", ""), 200, "first-session")
	assert.Equal(t, "*************", page)
	assert.Equal(t, "sid=first-session", fork.sent("https://api.test/", cookie))
	assert.Equal(t, cookie, fork.visit("https://api.test/", cookie, "Set-Cookie", "sid=renewed-session"))

	assert.Equal(t, "sid=renewed-session", start("grandchild", "child", "root").sent("https://api.test/", cookie))
	assert.Equal(t, "sid=first-session", start("root").sent("https://api.test/", cookie))
}

func TestACookieThatCannotBeStoredIsNotPassedOn(t *testing.T) {
	r := granted(t, secret(value, inForm))
	r.putError = status.Error(codes.Unavailable, "gone")
	exchange, err := r.Prepare(form("user[password]=" + token))
	require.NoError(t, err)
	assert.Equal(t, unavailable(), exchange.Scrub(&http.Response{Header: header([]string{"Set-Cookie", "sid=first-session"})}))
}

func TestTheOldestCookiesAreForgotten(t *testing.T) {
	r := newRig(t, &sync.Map{}, strings.Repeat("s", 32)).grant(secret(value, inForm))
	first, last := r.logIn(), ""
	for i := range maxCookies {
		last = r.visit("https://api.test/", "", "Set-Cookie", fmt.Sprintf("c%d=long-enough", i))
	}
	assert.Equal(t, first+"; c95=long-enough", r.sent("https://api.test/", first+"; "+last))
}

func FuzzCookies(f *testing.F) {
	f.Add("sid=", "; Path=/", "a=b")
	f.Add("", ";;Domain=\x00", "; ")
	f.Fuzz(func(t *testing.T, before, after, sent string) {
		const held = "held-value"
		if strings.Contains(before, ";") || isCSRFCookie(before) || len(before+after) > 1000 || strings.Contains(before+after+sent, held) ||
			!strings.Contains(before, "=") && strings.Contains(after, "=") {
			return
		}
		r := granted(t, secret(value, inForm))
		got, _ := r.response(form("user[password]="+token), 200, "", "Set-Cookie", before+held+after)
		require.NotContains(t, got.Get("Set-Cookie"), held)
		cookie, _, _ := strings.Cut(got.Get("Set-Cookie"), ";")
		require.NotContains(t, r.sent("https://other.test/", sent+";"+cookie), held)
	})
}
