//go:build long

package e2e

import (
	"encoding/json"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/client"
)

// sendToEdge makes a request with the stack's key, and headers as names and values in turn.
func (r *rig) sendToEdge(method, path, body string, headers ...string) *http.Response {
	r.t.Helper()
	access, err := client.StackConfig(r.DataDir)
	require.NoError(r.t, err)
	request, err := http.NewRequestWithContext(r.ctx, method, "http://"+r.Config.Edge.Listen+path, strings.NewReader(body))
	require.NoError(r.t, err)
	request.Header = http.Header{"Content-Type": {"application/json"}, "Authorization": {"Bearer " + access.APIKey}, "Coppice-Key": {access.APIKey}}
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	request.Host = request.Header.Get("Host")
	response, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(request)
	require.NoError(r.t, err)
	return response
}

type edgeAnswer struct {
	t      *testing.T
	status int
	body   string
}

func (r *rig) askEdge(method, path, body string, headers ...string) edgeAnswer {
	r.t.Helper()
	response := r.sendToEdge(method, path, body, headers...)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	require.NoError(r.t, err)
	return edgeAnswer{r.t, response.StatusCode, string(text)}
}

// is checks the status and a part of the body, and returns all of that.
func (a edgeAnswer) is(status int, part string) string {
	a.t.Helper()
	assert.True(a.t, a.status == status && strings.Contains(a.body, part), "want %d and %q, got %d: %.500s", status, part, a.status, a.body)
	return a.body
}

// e2bSandbox is a session that was made through E2B's API.
type e2bSandbox struct {
	session
	token string
}

func (r *rig) createForE2B() e2bSandbox {
	r.t.Helper()
	var made struct{ SandboxID, EnvdAccessToken string }
	answer := r.askEdge(http.MethodPost, "/sandboxes", `{"allow_internet_access": false}`).is(http.StatusCreated, "sandboxID")
	require.NoError(r.t, json.Unmarshal([]byte(answer), &made))
	return e2bSandbox{r.own(made.SandboxID), made.EnvdAccessToken}
}

func (s e2bSandbox) post(port, path, body string) edgeAnswer {
	s.t.Helper()
	return s.askEdge(http.MethodPost, path, body, "E2b-Sandbox-Id", s.id, "E2b-Sandbox-Port", port, "X-Access-Token", s.token)
}

// envd calls what stands in for E2B's daemon.
func (s e2bSandbox) envd(procedure, request string) edgeAnswer {
	s.t.Helper()
	return s.post("49983", "/"+procedure, request)
}
