package teams

import (
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/ids"
)

// edge makes a request, with headers in pairs, and returns its status and body.
func (tm *team) edge(method, path, body string, headers ...string) string {
	tm.t.Helper()
	request, err := http.NewRequestWithContext(tm.ctx, method, "http://"+theStack.Config.Edge.Listen+path, strings.NewReader(body))
	require.NoError(tm.t, err)
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	response, err := http.DefaultClient.Do(request)
	require.NoError(tm.t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	require.NoError(tm.t, err)
	return fmt.Sprintf("%d %s", response.StatusCode, text)
}

type e2bSandbox struct{ SandboxID, EnvdAccessToken, TrafficAccessToken string }

func (tm *team) sandboxOf(answer string) (s e2bSandbox) {
	tm.t.Helper()
	require.Regexp(tm.t, "^20[01] ", answer)
	require.NoError(tm.t, json.Unmarshal([]byte(answer[4:]), &s))
	return s
}

func TestTheEdgeKeepsOrganisationsAndRolesApart(t *testing.T) {
	t.Parallel()
	tm, stranger := newTeam(t), newTeam(t).admin.secret
	s := tm.sandboxOf(tm.edge("POST", "/sandboxes", `{"templateID": "base", "network": {"allowPublicTraffic": false}}`, "X-Api-Key", tm.developer.secret))
	native := tm.developer.coppice("create", "--public-port", "8001")
	for id, port := range map[string]string{s.SandboxID: "8000", native: "8001"} {
		tm.developer.coppice("exec", "-d", id, "--", "python3", "-m", "http.server", port)
		tm.developer.coppice("exec", id, "--", "sh", "-c", "printf hello >note; until curl -s localhost:"+port+"; do sleep .1; done")
	}
	at := func(id, port string, headers ...string) []string {
		return append(headers, "E2b-Sandbox-Id", id, "E2b-Sandbox-Port", port)
	}
	tool := func(name, arguments, key string) string {
		return tm.edge("POST", "/mcp", fmt.Sprintf(`{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": %q, "arguments": %s}}`, name, arguments),
			"Authorization", "Bearer "+key, "Content-Type", "application/json", "Accept", "application/json, text/event-stream")
	}
	sum := sha256.Sum256([]byte("note:read::" + s.EnvdAccessToken))
	signed := "/files?path=note&signature=" + url.QueryEscape("v1_"+base64.RawStdEncoding.EncodeToString(sum[:]))
	owners := map[string]func() string{
		"a public port": func() string { return tm.edge("GET", "/note", "", at(native, "8001")...) },
		"a port by key": func() string {
			return tm.edge("GET", "/note", "", at(s.SandboxID, "8000", "Coppice-Key", tm.developer.secret)...)
		},
		"a port by token": func() string {
			return tm.edge("GET", "/note", "", at(s.SandboxID, "8000", "E2b-Traffic-Access-Token", s.TrafficAccessToken)...)
		},
		"a file": func() string {
			return tm.edge("GET", "/files?path=note", "", at(s.SandboxID, "49983", "X-Access-Token", s.EnvdAccessToken)...)
		},
		"a signed URL": func() string { return tm.edge("GET", signed, "") },
		"MCP":          func() string { return tool("read", `{"path": "note", "session": "`+native+`"}`, tm.developer.secret) },
	}
	for route, ask := range owners {
		assert.Regexp(t, "(?s)^200 .*hello", ask(), route)
	}

	strangers := map[string]func(id string) string{
		"a port by key": func(id string) string { return tm.edge("GET", "/note", "", at(id, "8000", "Coppice-Key", stranger)...) },
		"a file": func(id string) string {
			return tm.edge("GET", "/files?path=note", "", at(id, "49983", "X-Access-Token", stranger)...)
		},
		"a signed URL": func(id string) string {
			return tm.edge("GET", "/files?path=note&signature=v1_x", "", at(id, "49983")...)
		},
		"MCP": func(id string) string { return tool("run", `{"command": "true", "session": "`+id+`"}`, stranger) },
	}
	for _, route := range []string{"GET ", "DELETE ", "POST /connect", "POST /timeout", "POST /pause", "POST /fork", "PUT /network", "GET /metrics", "GET /logs", "POST /snapshots"} {
		method, tail, _ := strings.Cut(route, " ")
		strangers[route] = func(id string) string { return tm.edge(method, "/sandboxes/"+id+tail, "{}", "X-Api-Key", stranger) }
	}
	absent := ids.Session.New()
	for route, ask := range strangers {
		assert.Equal(t, strings.ReplaceAll(ask(absent), absent, s.SandboxID), ask(s.SandboxID), route)
	}
	assert.Equal(t, strings.ReplaceAll(tm.edge("GET", "/", "", at(absent, "8000")...), absent, native), tm.edge("GET", "/", "", at(native, "8000")...))
	assert.Equal(t, "200 []\n", tm.edge("GET", "/v2/sandboxes", "", "X-Api-Key", stranger))

	seen := tm.sandboxOf(tm.edge("GET", "/sandboxes/"+s.SandboxID, "", "X-Api-Key", tm.viewer.secret))
	assert.Equal(t, "200 hello", tm.edge("GET", "/files?path=note", "", at(s.SandboxID, "49983", "X-Access-Token", seen.EnvdAccessToken)...))
	for route, answer := range map[string]string{
		"an upload": tm.edge("POST", "/files?path=note", "x", at(s.SandboxID, "49983", "X-Access-Token", seen.EnvdAccessToken, "Content-Type", "application/octet-stream")...),
		"a port":    tm.edge("GET", "/note", "", at(s.SandboxID, "8000", "Coppice-Key", tm.viewer.secret)...),
		"a kill":    tm.edge("DELETE", "/sandboxes/"+s.SandboxID, "", "X-Api-Key", tm.viewer.secret),
		"MCP":       tool("run", `{"command": "true", "session": "`+native+`"}`, tm.viewer.secret),
	} {
		assert.Contains(t, answer, "its role is viewer", route)
	}

	tm.admin.coppice("key", "revoke", tm.developer.secret)
	delete(owners, "a public port")
	for route, ask := range owners {
		assert.Regexp(t, "^401 ", ask(), route)
	}
}
