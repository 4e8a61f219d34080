package policy_test

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/policy"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func input(t *testing.T, fields string) map[string]any {
	var parsed map[string]any
	require.NoError(t, json.Unmarshal([]byte(`{"rules": [
		{"host": "api.test", "methods": ["GET", "HEAD"]},
		{"host": "*.cdn.test", "source": "secret", "ports": [443], "methods": []},
		{"host": "db.test", "ports": [5432], "opaque": true},
		{"host": "192.0.2.0/24"},
		{"host": "*", "ports": [8080]}], `+fields+`}`), &parsed))
	return parsed
}

func TestBuiltin(t *testing.T) {
	for _, c := range []struct{ input, rule, denial string }{
		{`"action": "lookup", "host": "api.test"`, "allow api.test", ""},
		{`"action": "lookup", "host": "api.test", "rules": []`, "default", "api.test is not among"},
		{`"action": "connect", "host": "a.b.cdn.test", "port": 443`, "secret *.cdn.test", ""},
		{`"action": "connect", "host": "cdn.test", "port": 443`, "allow *", "port 443 of cdn.test"},
		{`"action": "connect", "host": "xcdn.test", "port": 443`, "allow *", "port 443"},
		{`"action": "connect", "host": "db.test", "port": 5432, "opaque": true`, "allow db.test", ""},
		{`"action": "connect", "host": "api.test", "port": 443, "opaque": true`, "allow api.test", "port 443"},
		{`"action": "connect", "host": "192.0.2.7", "port": 80`, "allow 192.0.2.0/24", ""},
		{`"action": "connect", "host": "192.0.3.7", "port": 8080`, "default", "not among"},
		{`"action": "request", "host": "api.test", "port": 443, "method": "GET"`, "allow api.test", ""},
		{`"action": "request", "host": "a.cdn.test", "port": 443, "method": "PUT"`, "secret *.cdn.test", ""},
		{`"action": "request", "host": "api.test", "port": 443, "method": "PUT"`, "allow api.test", "only GET, HEAD may be sent"},
		{`"action": "request", "host": "api.test", "port": 81, "method": "GET"`, "allow api.test", "port 81"},
		{`"action": "exec", "host": "api.test"`, "default", "exec is not an action"},
	} {
		decision := policy.Builtin().Decide(t.Context(), input(t, c.input))
		assert.Equal(t, c.denial == "", policy.Allows(decision), c.input)
		assert.Equal(t, c.rule, decision.GetRule(), c.input)
		assert.Contains(t, decision.GetReason(), c.denial, c.input)
	}
	assert.False(t, policy.Allows(policy.Builtin().Decide(t.Context(), nil)))
}

func TestPolicyBuildsOnTheBuiltinOne(t *testing.T) {
	source := "\ufeff" + strings.ReplaceAll(`package mine

decision := {"verdict": "deny", "rule": "no-admin", "reason": $"{input.path} is for people"} if {
	startswith(input.path, "/admin")
} else := data.coppice.builtin.decision
`, "\n", "\r\n")
	compiled, err := policy.Compile(t.Context(), source)
	require.NoError(t, err)
	const request = `"action": "request", "host": "api.test", "port": 443, "method": "GET", "path": `
	assert.True(t, policy.Allows(compiled.Decide(t.Context(), input(t, request+`"/"`))))
	assert.Equal(t, "/admin is for people", compiled.Decide(t.Context(), input(t, request+`"/admin"`)).GetReason())

	again, err := policy.Compile(t.Context(), source)
	require.NoError(t, err)
	assert.Same(t, compiled, again)
}

func TestCompileRefuses(t *testing.T) {
	for source, want := range map[string]string{
		"":                                              "empty module",
		"package p\n\ndecision := {":                    "policy.rego:3",
		"package p\nallow := true":                      "needs a rule",
		"package coppice.builtin\ndecision := 1":        "is taken",
		"package p\ndecision := http.send({})":          "policy.rego:2: rego_type_error: undefined function http.send",
		"package p\ndecision := opa.runtime()":          "undefined function",
		"package p\ndecision := time.now_ns()":          "undefined function",
		"package p\ndecision := json.verify_schema({})": "undefined function",
		"package p\ndecision := x if x := count([]) with count as http.send": "http",
		strings.Repeat("#", 300_000):                                         "the limit is",
	} {
		_, err := policy.Compile(t.Context(), source)
		assert.Equal(t, codes.InvalidArgument, status.Code(err), want)
		assert.ErrorContains(t, err, want)
	}
}

func TestAnythingButAllowDenies(t *testing.T) {
	for rules, want := range map[string]string{
		`decision := {"verdict": "allow"} if input.absent`: "no decision",
		`decision := true`:                   "must be an object",
		`decision := {"verdict": "may"}`:     "must be an object",
		`decision := {"verdict": ["allow"]}`: "must be an object",
		`decision := {"verdict": "deny"}`:    "denies this",
		`decision := {"verdict": "deny"} if { to_number(input.host) } else := {"verdict": "allow"}`: "to_number",
		`decision := {"verdict": v} if some v in ["allow", "deny"]`:                                 "conflicting values",
		`n := split("` + strings.Repeat("x", 1000) + `", "")
		decision := {"verdict": "allow"} if { some a, _ in n; some b, _ in n; some c, _ in n; a + b + c < 0 }`: "did not answer within",
	} {
		compiled, err := policy.Compile(t.Context(), "package p\n"+rules)
		require.NoError(t, err)
		decision := compiled.Decide(t.Context(), map[string]any{"host": "api.test"})
		assert.Equal(t, coppicev1.Verdict_VERDICT_DENY, decision.GetVerdict(), rules)
		assert.Contains(t, decision.GetReason(), want)
	}
}

func TestCheckRules(t *testing.T) {
	for _, host := range []string{"*", "*.a.test", "API.test.", "localhost", "_srv.1.test", "192.0.2.1", "192.0.2.0/24"} {
		assert.NoError(t, policy.CheckRules([]*coppicev1.HostRule{{Host: host, Methods: []string{"get"}}}))
	}
	for want, rules := range map[string][]*coppicev1.HostRule{
		"no scheme":          {{Host: "https://a.test"}},
		"whole labels":       {{Host: "a*.test"}},
		"no IPv6":            {{Host: "2001:db8::1"}},
		"write 192.0.2.0/24": {{Host: "192.0.2.1/24"}},
		"xn--":               {{Host: "bücher.test"}},
		"a host is":          {{Host: "127.1"}},
		"not an HTTP method": {{Host: "a.test", Methods: []string{"GET /"}}},
		"not a port":         {{Host: "a.test", Ports: []uint32{0}}},
		"cannot be seen":     {{Host: "a.test", Methods: []string{"GET"}, Opaque: true}},
		"port 443 of a.test": {{Host: "a.test"}, {Host: "A.test", Ports: []uint32{443}, Opaque: true}},
	} {
		err := policy.CheckRules(rules)
		assert.Equal(t, codes.InvalidArgument, status.Code(err), want)
		assert.ErrorContains(t, err, want)
	}
}
