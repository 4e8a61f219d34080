//go:build frameworks

package agents

import (
	"encoding/json"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	openregistry "github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// framework prepares one of the frameworks' programs, with their telemetry and downloads off.
func (r *rig) framework(program string, args ...string) *exec.Cmd {
	cmd := r.program(tool("python", "frameworks", "bin", program), args...)
	cmd.Env = append(cmd.Env, "HARBOR_TELEMETRY=off", "LITELLM_LOCAL_MODEL_COST_MAP=True", "DO_NOT_TRACK=1", "OTEL_SDK_DISABLED=true")
	return cmd
}

// pytestTwice runs a suite twice, so that the second run meets what the first has left.
func (r *rig) pytestTwice(file, summary string) {
	for range 2 {
		output := r.output(r.framework("pytest", "--quiet", "-rs", "-p", "no:cacheprovider", filepath.Join("testdata", "frameworks", file)))
		r.t.Log(output)
		assert.Regexp(r.t, `(?m)^`+summary+`(, \d+ warnings?)? in `, output)
	}
}

// The suite skips the rules that the E2B backend cannot keep: see its output.
func TestFrameworkPydanticAI(t *testing.T) {
	newRig(t).pytestTwice("test_pydantic_ai.py", "46 passed, 2 skipped")
}

func TestFrameworkInspect(t *testing.T) {
	newRig(t).pytestTwice("test_inspect.py", "82 passed, 18 xfailed")
}

// serveDebian serves the image that a task of Harbor's names. Harbor cannot log in to a registry.
func serveDebian(t *testing.T) {
	const address = "127.0.0.1:5001"
	listener, err := net.Listen("tcp", address)
	require.NoError(t, err)
	server := &http.Server{Handler: openregistry.New(openregistry.Logger(log.New(io.Discard, "", 0)))}
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { _ = server.Close() })

	layer, err := tarball.LayerFromFile(tool("docker", "debian.tar"))
	require.NoError(t, err)
	image, err := imageOf(v1.Config{Env: []string{"PATH=/usr/sbin:/usr/bin", "PLACE=the image"}})
	require.NoError(t, err)
	image, err = mutate.AppendLayers(image, layer)
	require.NoError(t, err)
	require.NoError(t, remote.Write(name.MustParseReference(address+"/debian"), image))
}

func TestFrameworkHarbor(t *testing.T) {
	r := newRig(t)
	serveDebian(t)
	// Trials side by side wait for one build, and the second job finds the templates of the first.
	for range 2 {
		jobs := t.TempDir()
		t.Log(r.output(r.framework("harbor", "run", "--path", filepath.Join("testdata", "frameworks", "harbor"),
			"--agent", "oracle", "--env", "e2b", "--n-attempts", "2", "--n-concurrent", "4", "--jobs-dir", jobs)))
		results, err := filepath.Glob(filepath.Join(jobs, "*", "*", "result.json"))
		require.NoError(t, err)
		require.Len(t, results, 4)
		for _, path := range results {
			var trial struct {
				Verifier  struct{ Rewards map[string]float64 } `json:"verifier_result"`
				Exception any                                  `json:"exception_info"`
			}
			text, err := os.ReadFile(path)
			require.NoError(t, err)
			require.NoError(t, json.Unmarshal(text, &trial))
			assert.Nil(t, trial.Exception, path)
			assert.Equal(t, map[string]float64{"reward": 1}, trial.Verifier.Rewards, path)
		}
	}
}
