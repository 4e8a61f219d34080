// Package compose checks the stack's files without an engine. `make test-deploy` runs them.
package compose

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/config"
)

type service struct {
	User, Image, Restart string
	Privileged           bool
	Profiles             []string
	CapAdd               []string `json:"cap_add"`
	CapDrop              []string `json:"cap_drop"`
	Devices              []any
	Ports                []struct {
		HostIP string `json:"host_ip"`
	}
	Networks    map[string]any
	Environment map[string]string
	Healthcheck struct{ Test []string }
	Build       struct{ Target string }
}

// resolve has Compose itself read the files, with every profile.
func resolve(t *testing.T, envFile string, files ...string) []byte {
	args := []string{"--env-file", envFile, "--profile", "*"}
	for _, file := range files {
		args = append(args, "--file", file)
	}
	var complaint strings.Builder
	cmd := exec.Command(filepath.Join("..", "..", ".tools", "docker-compose"), append(args, "config", "--format", "json")...)
	cmd.Env, cmd.Stderr = []string{"HOME=" + t.TempDir()}, &complaint
	output, err := cmd.Output()
	require.NoError(t, err, "run `make test-deps` first\n%s", &complaint)
	require.Empty(t, complaint.String())
	return output
}

func servicesOf(t *testing.T, files ...string) map[string]service {
	var project struct{ Services map[string]service }
	require.NoError(t, json.Unmarshal(resolve(t, os.DevNull, files...), &project))
	require.Contains(t, project.Services, "node-2")
	return project.Services
}

func TestEachServiceGetsOnlyWhatItNeeds(t *testing.T) {
	for name, s := range servicesOf(t, "compose.yaml", "compose.firecracker.yaml", "compose.metrics.yaml") {
		isNode, lasts := strings.HasPrefix(name, "node"), s.Restart != "no"
		require.False(t, s.Privileged, name)
		require.Equal(t, isNode, len(s.CapAdd) > 0, name)
		require.Equal(t, isNode, len(s.Devices) > 0, name)
		require.NotContains(t, s.CapAdd, "ALL", name)
		require.Equal(t, name != "setup", len(s.CapDrop) == 1 && s.CapDrop[0] == "ALL", name)
		require.Equal(t, lasts && !isNode, strings.HasPrefix(s.User, "2000000"), name)
		require.Equal(t, lasts, len(s.Healthcheck.Test) > 0, name)
		require.Equal(t, strings.HasSuffix(name, "-2"), len(s.Profiles) > 0, name)
		require.Equal(t, name == "scheduler" || name == "edge", len(s.Ports) > 0, name)
		for _, port := range s.Ports {
			require.Equal(t, "127.0.0.1", port.HostIP, name)
		}
	}
}

func TestPrometheusIsToldOfEveryService(t *testing.T) {
	targets, err := os.ReadFile("prometheus.yml")
	require.NoError(t, err)
	all := servicesOf(t, "compose.yaml", "compose.metrics.yaml")
	for name, s := range all {
		isService := s.Image == all["setup"].Image && s.Restart != "no"
		_, joins := s.Networks["metrics"]
		require.Equal(t, isService, joins, name)
		require.Equal(t, isService, s.Environment["COPPICE__METRICS__LISTEN"] == ":7424", name)
		require.Equal(t, isService, regexp.MustCompile(`[\[ ]`+name+":7424").Match(targets), name)
	}
}

func TestEveryImageIsBuiltFromArguments(t *testing.T) {
	text, err := os.ReadFile("Dockerfile")
	require.NoError(t, err)
	stages := map[string]bool{}
	for _, from := range regexp.MustCompile(`(?m)^FROM (\S+) AS (\S+)$`).FindAllStringSubmatch(string(text), -1) {
		require.True(t, stages[from[1]] || strings.HasPrefix(from[1], "${"), from[0])
		stages[from[2]] = true
	}
	for _, copied := range regexp.MustCompile(`(?m)^COPY (?:--chmod=\d+ )?([^-\s]\S*)`).FindAllStringSubmatch(string(text), -1) {
		_, err := os.Stat(filepath.Join("..", "..", copied[1]))
		require.NoError(t, err)
	}
	all := servicesOf(t, "compose.yaml")
	for name, s := range all {
		require.True(t, stages[s.Build.Target] || s.Image == all["setup"].Image, name)
	}
}

func TestTheExamplesHoldTheDefaults(t *testing.T) {
	require.JSONEq(t, string(resolve(t, os.DevNull, "compose.yaml")), string(resolve(t, ".env.example", "compose.yaml")))
	conf := config.Default()
	require.NoError(t, conf.Load("config/coppice.yaml"))
	require.Equal(t, config.Default(), conf)
}
