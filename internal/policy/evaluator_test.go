package policy_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/policy"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func decide(t *testing.T, own, ceiling, fields string) *coppicev1.Decision {
	evaluator, err := policy.NewEvaluator(t.Context(), own, ceiling)
	require.NoError(t, err)
	return evaluator.Decide(t.Context(), input(t, fields))
}

func verdict(decision *coppicev1.Decision) string {
	return strings.ToLower(strings.TrimPrefix(decision.GetVerdict().String(), "VERDICT_"))
}

func TestTheStricterAnswerWins(t *testing.T) {
	order := []string{"allow", "ask", "deny"}
	for action, rule := range map[string]string{"request": "decision", "command": "command_decision", "tool": "tool_decision"} {
		says := func(verdict string) string { return fmt.Sprintf("package p\n%s := {\"verdict\": %q}", rule, verdict) }
		for i, own := range order {
			for j, ceiling := range order {
				decision := decide(t, says(own), says(ceiling), `"action": "`+action+`"`)
				assert.Equal(t, order[max(i, j)], verdict(decision), "%s: %s under %s", action, own, ceiling)
				assert.Equal(t, j > 0 && j >= i, decision.GetCeiling(), "%s: %s under %s", action, own, ceiling)
			}
		}
	}
}

func TestPolicyDecidesOnlyActionsItHasRulesFor(t *testing.T) {
	const egress, files = "package p\ndefault decision := {\"verdict\": \"deny\"}", "package p\nfile_decision := {\"verdict\": \"allow\"} if input.path == \"/a\""
	for _, action := range []string{"command", "file", "lifecycle", "tool"} {
		assert.Equal(t, "allow", verdict(decide(t, egress, egress, `"action": "`+action+`"`)), action)
	}
	assert.Equal(t, "deny", verdict(decide(t, "", files, `"action": "file", "path": "/b"`)), "a rule without an answer denies")
	assert.Equal(t, "allow", verdict(decide(t, files, files, `"action": "lookup", "host": "api.test"`)))
	assert.Equal(t, "deny", verdict(decide(t, files, files, `"action": "lookup", "host": "api.test", "rules": []`)))
}

func TestUninspectableTrafficIsDenied(t *testing.T) {
	const (
		opaque    = `"action": "connect", "host": "db.test", "port": 5432, "opaque": true`
		webSocket = `"action": "request", "host": "api.test", "port": 443, "method": "GET", "websocket": true`
		requests  = "package p\ndecision := data.coppice.builtin.decision\n"
		tools     = "\ntool_decision := {\"verdict\": \"allow\"}"
		accepts   = "package p\ndecision := {\"verdict\": \"allow\", \"uninspected\": true}"
	)
	for _, c := range []struct{ own, ceiling, input, want string }{
		{requests + tools, "", opaque, "allow"},
		{"package p\ndecision := {\"verdict\": \"ask\"}", "", opaque, "deny"},
		{accepts, requests, opaque, "deny"},
		{"", "package p" + tools, opaque, "deny"},
		{"", "package p\nfile_decision := {\"verdict\": \"deny\"}", opaque, "allow"},
		{"", accepts + tools, opaque, "allow"},
		{requests, requests, webSocket, "allow"},
		{requests + tools, "", webSocket, "deny"},
		{accepts, requests + tools, webSocket, "deny"},
		{"", accepts + tools, webSocket, "allow"},
	} {
		assert.Equal(t, c.want, verdict(decide(t, c.own, c.ceiling, c.input)), "%+v", c)
	}
}

func TestShippedPolicies(t *testing.T) {
	request := func(method, host, path string) string {
		return fmt.Sprintf(`"action": "request", "port": 443, "method": %q, "host": %q, "path": %q, "rules": [{"host": %[2]q}]`, method, host, path)
	}
	names := []string{"@package-registries", "@read-only", "@ask-before-write"}
	require.Len(t, policy.Shipped(), len(names))
	for fields, wanted := range map[string]string{
		`"action": "lookup", "host": "pypi.org"`:                                 "allow allow allow",
		`"action": "lookup", "host": "pypi.org.test"`:                            "deny allow allow",
		`"action": "connect", "host": "pypi.org", "port": 8080, "opaque": false`: "deny allow allow",
		`"action": "connect", "host": "db.test", "port": 5432, "opaque": true`:   "deny deny deny",
		request("GET", "pypi.org", "/simple/"):                                   "allow allow allow",
		request("GET", "pypi.org", "/") + `, "websocket": true`:                  "deny deny ask",
		request("PUT", "registry.npmjs.org", "/left-pad"):                        "deny deny ask",
		request("GET", "api.test", "/"):                                          "deny allow allow",
		request("POST", "github.com", "/a/b/git-upload-pack"):                    "deny allow allow",
		request("POST", "gitlab.com", "/a/b/c.git/git-upload-pack"):              "deny allow allow",
		request("POST", "github.com", "/a/b.git/git-receive-pack"):               "deny deny ask",
		request("POST", "gitlab.com", "/api/v4/files/a.git/git-upload-pack"):     "deny deny ask",
		request("POST", "api.test", "/a/b.git/git-upload-pack"):                  "deny deny ask",
		`"action": "tool", "tool": "read_file"`:                                  "allow allow allow",
		`"action": "tool", "tool": "readjust"`:                                   "allow allow ask",
		`"action": "file", "operation": "remove", "path": "/etc/passwd"`:         "allow deny ask",
		`"action": "command", "args": ["ls"]`:                                    "allow allow allow",
		`"action": "lifecycle", "operation": "fork"`:                             "allow allow allow",
	} {
		for i, want := range strings.Fields(wanted) {
			source := policy.Shipped()[names[i]]
			assert.Equal(t, want, verdict(decide(t, source, "", fields)), "%s: %s", names[i], fields)
			assert.Equal(t, want, verdict(decide(t, "package p\ndecision := {\"verdict\": \"allow\"}", source, fields)), "%s as the ceiling: %s", names[i], fields)
		}
	}
	for _, name := range names {
		assert.Equal(t, "deny", verdict(decide(t, policy.Shipped()[name], "", request("POST", "api.test", "/")+`, "rules": []`)), "%s allows no host beyond the rules", name)
	}
}
