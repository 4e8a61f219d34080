package inject

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheLimitOfAForm(t *testing.T) {
	r, start := granted(t, secret(value, inForm)), "user[password]="+token+"&a="
	for size, filled := range map[int]bool{units.MiB: true, units.MiB + 1: false} {
		for _, announced := range []int{size, -1} {
			req := form(start + strings.Repeat("a", size-len(start)))
			req.ContentLength = int64(announced)
			sent, err := io.ReadAll(r.prepared(req).Body)
			require.NoError(t, err)
			assert.Equal(t, filled, !strings.Contains(string(sent), token), size)
		}
	}
}

func TestTheLimitOfACookie(t *testing.T) {
	logIn := func(size int) error {
		exchange, err := granted(t, secret(value, inForm)).Prepare(form("user[password]=" + token))
		require.NoError(t, err)
		return exchange.Scrub(&http.Response{Header: header([]string{"Set-Cookie", "a=" + strings.Repeat("x", size-2)}), Body: http.NoBody})
	}
	assert.NoError(t, logIn(8*units.KiB))
	assert.ErrorContains(t, logIn(8*units.KiB+1), "above 8192 bytes")
}

func TestTheLimitOfCookies(t *testing.T) {
	r := granted(t, secret(value, inForm))
	first := r.logIn()
	for i := range 95 {
		r.visit("https://api.test/", "", "Set-Cookie", fmt.Sprintf("c%d=long-enough", i))
	}
	assert.Equal(t, "sid=first-session", r.sent("https://api.test/", first))
	r.visit("https://api.test/", "", "Set-Cookie", "more=long-enough")
	assert.Equal(t, first, r.sent("https://api.test/", first))
}

func TestTheLimitOfLoginHosts(t *testing.T) {
	r := granted(t, secret(value, inForm))
	r.logIn()
	add := func(host int) {
		require.NoError(t, r.jar.store(nil, []string{fmt.Sprint(host, ".test")}, []string{"TOKEN"}, ""))
	}
	for host := range 15 {
		add(host)
	}
	assert.NotEmpty(t, r.jar.state.needs("api.test"))
	add(15)
	assert.Empty(t, r.jar.state.needs("api.test"))
}
