// Package agents tests what people bring to Coppice: their images, and programs written
// for E2B's API, MCP or gRPC. The tests run in a network namespace with no route out, since
// E2B's sandboxes may reach anything by default.
package agents

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/e2e/site"
	"github.com/coppice/coppice/e2e/stack"
)

const (
	siteName = "api.agents.test"
	testTime = 5 * time.Minute
)

var (
	theStack    *stack.Stack
	theRegistry *registry
	// prepare runs where Debian's packages can still be reached.
	prepare = func() error { return nil }
)

func TestMain(m *testing.M) {
	stack.RunIsolated("", prepare, func() error { return run(m) })
}

// serveSite answers with a header that it was sent, and with that header's digest, which is not masked.
// It also serves the registry.
func serveSite(w http.ResponseWriter, r *http.Request) {
	if strings.HasPrefix(r.URL.Path, "/v2/") {
		httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: registryAddress}).ServeHTTP(w, r)
		return
	}
	token := r.Header.Get("X-Token")
	fmt.Fprintf(w, "%s %.4x", token, sha256.Sum256([]byte(token)))
}

func run(m *testing.M) (err error) {
	dir, err := os.MkdirTemp("", "coppice-agents")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	local, err := site.Serve(siteName, dir, http.HandlerFunc(serveSite))
	if err != nil {
		return err
	}
	defer local.Close()
	if theRegistry, err = startRegistry(dir); err != nil {
		return err
	}
	defer theRegistry.stop()
	options := stack.Options{Settings: map[string]any{"node.pool_size": 1, "gateway.allow_networks": []string{"127.0.0.1/32"}}}
	local.Connect(&options)
	if theStack, err = stack.Start(options); err != nil {
		return err
	}
	if m.Run() != 0 {
		err = errors.New("tests have failed")
	}
	return errors.Join(err, theStack.Close())
}

// rig is one test's use of the stack. Its methods fail the test on an error.
type rig struct {
	*stack.Stack
	t   *testing.T
	ctx context.Context
}

func newRig(t *testing.T) *rig {
	t.Parallel()
	ctx, cancel := context.WithTimeout(context.Background(), stack.Scaled(testTime))
	t.Cleanup(func() {
		if cancel(); t.Failed() {
			t.Log(theStack.Logs(6))
		}
	})
	return &rig{theStack, t, ctx}
}

func (r *rig) coppice(args ...string) string {
	r.t.Helper()
	output, err := r.Coppice(r.ctx, args...)
	require.NoError(r.t, err)
	return output
}

// refused returns what a command that must fail has said.
func (r *rig) refused(args ...string) string {
	r.t.Helper()
	_, err := r.Coppice(r.ctx, args...)
	require.Error(r.t, err)
	return err.Error()
}

func (r *rig) create(flags ...string) string {
	r.t.Helper()
	id := r.coppice(append([]string{"create"}, flags...)...)
	r.t.Cleanup(func() { _, _ = r.Coppice(r.ctx, "rm", id) })
	return id
}

func (r *rig) sh(id, script string) string {
	r.t.Helper()
	return r.coppice("exec", id, "--", "sh", "-ec", script)
}

func tool(path ...string) string {
	return filepath.Join(append([]string{stack.Checkout(), ".tools"}, path...)...)
}

// program prepares one that knows of the stack only by client.env.
func (r *rig) program(name string, args ...string) *exec.Cmd {
	text, err := os.ReadFile(filepath.Join(r.DataDir, "client.env"))
	require.NoError(r.t, err)
	cmd := exec.CommandContext(r.ctx, name, args...)
	cmd.Env = append(strings.Fields(string(text)), "HOME="+r.t.TempDir(), "NO_UPDATE_NOTIFIER=1", "PYTHONDONTWRITEBYTECODE=1",
		"PATH="+stack.Bin("")+":"+tool()+":"+os.Getenv("PATH"), "SITE="+siteName, "PRIVATE_IMAGE="+theRegistry.image, "PASSWORD="+registryPassword)
	return cmd
}

// output runs a program that must succeed.
func (r *rig) output(cmd *exec.Cmd) string {
	r.t.Helper()
	output, err := cmd.CombinedOutput()
	require.NoError(r.t, err, "%s", output)
	return strings.TrimSpace(string(output))
}

func (r *rig) python(args ...string) string {
	r.t.Helper()
	return r.output(r.program(tool("python", "clients", "bin", "python"), args...))
}

// node runs a script where it finds the packages.
func (r *rig) node(script string) string {
	r.t.Helper()
	text, err := os.Open(script)
	require.NoError(r.t, err)
	defer text.Close()
	cmd := r.program(tool("node"), "--input-type=module")
	cmd.Dir, cmd.Stdin = tool("npm", "clients"), text
	return r.output(cmd)
}

// write makes files, by their names, in a new directory.
func write(t *testing.T, files map[string]string) string {
	dir := t.TempDir()
	for name, content := range files {
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o755))
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o644))
	}
	return dir
}
