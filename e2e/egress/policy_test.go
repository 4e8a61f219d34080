package egress

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// adminsOnly closes /admin to all but one team, and leaves the rest to the built-in policy.
const adminsOnly = `package test

decision := {"verdict": "deny", "rule": "admins-only", "reason": sprintf("%s is closed", [input.path])} if {
	startswith(input.path, "/admin")
	not input.session.labels.team == "admins"
} else := data.coppice.builtin.decision
`

func (r *rig) regoFile(source string) string {
	path := filepath.Join(r.t.TempDir(), "policy.rego")
	require.NoError(r.t, os.WriteFile(path, []byte(source), 0o600))
	return path
}

// setPolicy sets the policy that is named after the test.
func (r *rig) setPolicy(source string) (name string) {
	r.t.Helper()
	r.coppice("policy", "set", r.t.Name(), r.regoFile(source))
	return r.t.Name()
}

// fails runs a command that must fail, and returns its combined output.
func (r *rig) fails(stdin string, args ...string) string {
	r.t.Helper()
	cmd := r.Command(r.ctx, args...)
	cmd.Stdin = strings.NewReader(stdin)
	output, _ := cmd.CombinedOutput()
	assert.Equal(r.t, 1, cmd.ProcessState.ExitCode(), "%s", output)
	return string(output)
}

func TestAPolicyFromSetToDeleted(t *testing.T) {
	r := shared(t)
	h, name := r.site(greeter), r.setPolicy(adminsOnly)
	assert.Regexp(t, `(?s)deny.*admins-only.*/admin/x is closed`, r.fails(`{"action": "request", "path": "/admin/x"}`, "policy", "test", name))

	s := r.create("--allow", h.name, "--policy", name)
	s.requireReaches(h.url("/"))
	s.requireDenied(h.url("/admin"), "admins-only", "/admin is closed")
	s.requireDenied(r.host().url("/"), "default", "is not among")
	r.coppice("update", s.id, "--label", "team=admins")
	s.requireReaches(h.url("/admin"))

	// A policy that does not compile, or that uses the network, leaves the old one in force.
	for source, complaint := range map[string]string{
		"package test\n\ndecision := {":              "policy.rego:3",
		"package test\ndecision := http.send(input)": "http.send",
	} {
		assert.Contains(t, r.fails("", "policy", "set", name, r.regoFile(source)), complaint)
	}
	s.requireReaches(h.url("/"))

	for _, replaced := range []struct{ rule, denial, reason string }{
		{`decision := {"verdict": "deny", "rule": "closed", "reason": "not today"}`, "closed", "not today"},
		{`decision := {"verdict": "allow"} if input.host == "none.test"`, "default", "no decision"},
		{`decision := {"verdict": "allow"} if to_number(input.host) > 0`, "error", "the policy failed"},
		{`decision := true`, "error", "must be an object"},
	} {
		r.setPolicy("package test\n" + replaced.rule)
		s.requireDenied(h.url("/"), replaced.denial, replaced.reason)
	}

	r.setPolicy(adminsOnly)
	s.requireReaches(h.url("/"))
	r.coppice("policy", "rm", name)
	_, err := r.Coppice(r.ctx, "exec", s.id, "--", "true")
	assert.ErrorContains(t, err, "has been deleted")
	r.coppice("update", s.id, "--policy", "")
	s.requireReaches(h.url("/"))
}

func TestThePolicyChecksThePathThatIsSent(t *testing.T) {
	r := shared(t)
	w := r.recordingSite()
	s := r.create("--allow", w.name, "--policy", r.setPolicy(adminsOnly))
	for _, version := range []string{"--http1.1", "--http2"} {
		asIs := version + " --path-as-is " + w.url("")
		for _, path := range []string{"//admin", "/open/../admin", "/./admin", "/%61dmin", "/open/%2e%2E/admin"} {
			s.requireDenied(asIs+path, "admins-only", "/admin is closed")
		}
		assert.Regexp(t, `(?s)rule: well-formed.* 400$`, s.sh(request(asIs+"/open/..%2fadmin")))
		assert.Empty(t, w.take())
		assert.Equal(t, "/open/a%2Fb/?q=/../%61", w.curl(s, asIs+"'/admin/..//%6fpen/a%2fb/.?q=/../%61'").RequestURI)
	}
}
