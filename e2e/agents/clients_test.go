package agents

import (
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/e2e/stack"
)

// Each script asserts for itself, and ends by saying so.
func requirePassed(t *testing.T, output string) {
	t.Helper()
	require.True(t, strings.HasSuffix(output, "passed"), output)
}

func TestE2BFromNpm(t *testing.T)       { requirePassed(t, newRig(t).node("testdata/sdk.mjs")) }
func TestE2BFromPyPI(t *testing.T)      { requirePassed(t, newRig(t).python("testdata/sdk.py")) }
func TestE2BFromPyPIAsync(t *testing.T) { requirePassed(t, newRig(t).python("testdata/sdk_async.py")) }
func TestMCP(t *testing.T)              { requirePassed(t, newRig(t).python("testdata/tools.py")) }

func TestE2BCommandLine(t *testing.T) {
	r := newRig(t)
	e2b := func(input string, args ...string) string {
		cmd := r.program(tool("npm", "clients", "node_modules", ".bin", "e2b"), args...)
		if input != "" {
			cmd.Stdin = strings.NewReader(input)
		}
		return r.output(cmd)
	}
	id := regexp.MustCompile(`ses[0-9a-z]{17}`).FindString(e2b("", "sandbox", "create", "base", "--detach"))
	require.NotEmpty(t, id)
	assert.Equal(t, "PIPED", e2b("piped", "sandbox", "exec", id, "--", "tr", "a-z", "A-Z"))
	assert.Contains(t, e2b("", "sandbox", "list"), id)
	assert.Contains(t, e2b("", "sandbox", "logs", id), "created")
	assert.Contains(t, e2b("", "template", "list"), "base")
	e2b("", "sandbox", "kill", id)
	assert.Contains(t, r.refused("inspect", id), "there is no session")
}

func TestGRPCClients(t *testing.T) {
	r, generated := newRig(t), t.TempDir()
	access, err := client.StackConfig(r.DataDir)
	require.NoError(t, err)
	grpcurl := func(request, method string) string {
		return r.output(r.program(tool("grpcurl"), "-plaintext", "-H", "authorization: Bearer "+access.APIKey, "-d", request, access.Addr, "coppice.v1."+method))
	}
	assert.Contains(t, grpcurl(`{"name": "by-grpcurl"}`, "SessionService/CreateSession"), "SESSION_STATE_RUNNING")
	assert.Contains(t, grpcurl(`{"session": "by-grpcurl", "command": {"args": ["printf", "hi"]}}`, "ProcessService/RunProcess"), `"stdout": "aGk="`)
	grpcurl(`{"session": "by-grpcurl"}`, "SessionService/DeleteSession")

	protos := filepath.Join(stack.Checkout(), "proto")
	files, err := filepath.Glob(filepath.Join(protos, "coppice", "v1", "*.proto"))
	require.NoError(t, err)
	r.python(append([]string{"-m", "grpc_tools.protoc", "-I", protos, "-I", tool("proto"), "--python_out", generated, "--grpc_python_out", generated,
		tool("proto", "buf", "validate", "validate.proto")}, files...)...)
	requirePassed(t, r.python("testdata/generated.py", generated))
}

func TestExamples(t *testing.T) {
	r, examples := newRig(t), filepath.Join(stack.Checkout(), "examples")
	program := filepath.Join(t.TempDir(), "example")
	build := r.program("go", "build", "-o", program, filepath.Join(examples, "go"))
	build.Env = nil
	r.output(build)
	assert.Equal(t, "parent: 1\nfork: 2", r.output(r.program(program)))
	assert.Equal(t, "still here", r.python(filepath.Join(examples, "python", "pause.py")))
	assert.Regexp(t, `^failed: .*\npassed: .*\nfailed: .*\nkept ses\w+$`, r.output(r.program(filepath.Join(examples, "three-fixes", "try.sh"))))
}
