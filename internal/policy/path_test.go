package policy_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/policy"
)

const getFromAPI = `"action": "request", "host": "api.test", "port": 443, "method": "GET", "path": "//admin", "websocket": false, "rules": [{"host": "api.test"}]`

func TestEveryWayToReadThePathIsSeen(t *testing.T) {
	const deny, otherwise = `decision := {"verdict": "deny"} if `, ` else := data.coppice.builtin.decision`
	for source, want := range map[string]bool{
		deny + `{ startswith(input.path, "/admin") }` + otherwise:                  true,
		deny + `{ input.path == "/admin" }`:                                        true,
		deny + `{ not input["path"] == "/open" }` + otherwise:                      true,
		deny + `{ key := concat("", ["pa", "th"]); input[key] == "/admin" }`:       true,
		deny + `{ some value in input; value == "/admin" }`:                        true,
		deny + `{ object.get(input, "path", "") == "/admin" }`:                     true,
		deny + `{ all := input; all.path == "/admin" }`:                            true,
		deny + `{ {"path": "/admin"} = input }`:                                    true,
		deny + `{ every part in split(input.path, "/") { part != "admin" } }`:      true,
		deny + `{ count([1 | input.path == "/admin"]) > 0 }`:                       true,
		deny + `{ $"{input.path}" == "/admin" }`:                                   true,
		deny + `{ data.coppice.builtin.host == "" with input.host as input.path }`: true,
		"import input.path as where\n" + deny + `{ where == "/admin" }`:            true,
		"import input as all\n" + deny + `{ all.path == "/admin" }`:                true,
		"where := input.path\n" + deny + `{ where == "/admin" }`:                   true,
		"where contains input.path\n" + deny + `{ "/admin" in where }`:             true,
		"where[input.path] := 1\n" + deny + `{ where["/admin"] }`:                  true,
		"where.at[input.path].x := 1\n" + deny + `{ where.at["/admin"] }`:          true,
		"where(_) := input.path\n" + deny + `{ where(1) == "/admin" }`:             true,
		"default decision := {}\n" + deny + `{ input.path == "/admin" }`:           true,
		deny + `{ false } else := {"verdict": {"/admin": "deny"}[input.path]}`:     true,
		deny + `{ to_number(input.host) > 0 }`:                                     true,

		deny + `{ input.method == "PUT" }` + otherwise:                              false,
		deny + `{ input.host == "other.test"; input.path == "/admin" }` + otherwise: false,
		`file_decision := {"verdict": "deny"} if input.path == "/admin"`:            false,
	} {
		source = "package p\n" + source
		for _, sources := range [][2]string{{source, ""}, {"", source}} {
			evaluator, err := policy.NewEvaluator(t.Context(), sources[0], sources[1])
			require.NoError(t, err, source)
			assert.Equal(t, want, evaluator.ReadsPath(t.Context(), input(t, getFromAPI)), source)
		}
	}
}

func TestShippedPoliciesDoNotReadThePathOfADownload(t *testing.T) {
	for name, source := range policy.Shipped() {
		evaluator, err := policy.NewEvaluator(t.Context(), source, source)
		require.NoError(t, err)
		assert.False(t, evaluator.ReadsPath(t.Context(), input(t, getFromAPI)), name)
	}
}
