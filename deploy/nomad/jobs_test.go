// Package nomad checks these files without an agent. e2e/deploy runs them.
package nomad

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func nomad(t *testing.T, args ...string) (string, error) {
	cmd := exec.Command("../../.tools/nomad", args...)
	// With no agent there, it validates by itself.
	cmd.Env = []string{"CHECKPOINT_DISABLE=1", "NOMAD_ADDR=unix://" + filepath.Join(t.TempDir(), "none")}
	output, err := cmd.CombinedOutput()
	return string(output), err
}

func TestTheFilesAreValid(t *testing.T) {
	rest := filepath.Join(t.TempDir(), "agent.hcl")
	require.NoError(t, os.WriteFile(rest, []byte("data_dir = \"/opt/nomad\"\nbind_addr = \"127.0.0.1\"\nclient { enabled = true }"), 0o600))
	for _, args := range [][]string{
		{"fmt", "-check", "."},
		{"config", "validate", rest, "client.hcl"},
		{"job", "validate", "-var", "edge_domain=example.test", "coppice.nomad.hcl"},
		{"job", "validate", "-var", "edge_domain=example.test", "-var", "metrics_network=private", "coppice.nomad.hcl"},
		{"job", "validate", "coppice-node.nomad.hcl"},
		{"job", "validate", "-var", "metrics_network=private", "-var", "volume_size=10GiB", "coppice-node.nomad.hcl"},
	} {
		output, err := nomad(t, args...)
		assert.NoError(t, err, "%v\n%s", args, output)
		assert.NotContains(t, output, "Warning", args)
	}
}

func TestTheLocalVaultIsRefused(t *testing.T) {
	output, err := nomad(t, "job", "validate", "-var", "edge_domain=example.test", "-var", "vault=local", "coppice.nomad.hcl")
	assert.Error(t, err)
	assert.Contains(t, output, "would end with its allocation")
}
