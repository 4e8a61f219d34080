package pluginhost

import (
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/plugins"
	pluginv1 "github.com/coppice/coppice/proto/coppice/plugin/v1"
)

var contract = plugins.Contract{Kind: "storage", Version: 1}

// envRecorder is a plugin that writes its environment to a file.
type envRecorder struct{}

func (envRecorder) Configure(_ context.Context, setup plugins.Setup) error {
	return os.WriteFile(filepath.Join(setup.StateDir, "env"), []byte(strings.Join(os.Environ(), "\n")), 0o600)
}

func TestMain(m *testing.M) {
	if version, err := strconv.Atoi(os.Getenv("CONTRACT_VERSION")); err == nil {
		plugins.Contract{Kind: contract.Kind, Version: version}.Serve(envRecorder{}, func(*grpc.Server) {})
		return
	}
	m.Run()
}

// install installs envRecorder with a pinned checksum, serving the given contract version.
func install(t *testing.T, version string) Spec {
	script := fmt.Appendf(nil, "#!/bin/sh\nexec '%s'\n", os.Args[0])
	conf := config.Config{PluginDir: t.TempDir(), Plugins: map[string]config.Launch{
		"storage-recorder": {SHA256: fmt.Sprintf("%X", sha256.Sum256(script)), Env: map[string]string{"CONTRACT_VERSION": version}},
	}}
	require.NoError(t, os.WriteFile(filepath.Join(conf.PluginDir, "coppice-storage-recorder"), script, 0o700))
	return Find(conf, contract, config.Plugin{Name: "recorder"}, t.TempDir())
}

func TestAPluginGetsOnlyTheEnvironmentThatItIsGiven(t *testing.T) {
	t.Setenv("AWS_SECRET_ACCESS_KEY", "the host's own")
	spec := install(t, "1")
	running, err := Start(spec)
	require.NoError(t, err)
	defer running.Close()
	env, err := os.ReadFile(filepath.Join(spec.StateDir, "env"))
	require.NoError(t, err)
	require.Contains(t, string(env), "CONTRACT_VERSION=1")
	require.NotRegexp(t, "AWS_|HOME=", string(env))
}

func TestChecksumIsVerifiedAtEveryStart(t *testing.T) {
	spec := install(t, "1")
	running, err := Start(spec)
	require.NoError(t, err)
	defer running.Close()
	restart := func() error {
		require.NoError(t, syscall.Kill(running.PID(), syscall.SIGKILL))
		_, err := pluginv1.NewPluginServiceClient(running).Configure(t.Context(), &pluginv1.ConfigureRequest{StateDir: spec.StateDir})
		return err
	}
	require.NoError(t, restart())
	require.NoError(t, os.WriteFile(spec.Path, []byte("#!/bin/sh\ntouch \"$0.ran\"\n"), 0o700))
	require.ErrorContains(t, restart(), "SHA-256")
	require.NoFileExists(t, spec.Path+".ran")
}

func TestAPluginOfAnotherVersionIsRefused(t *testing.T) {
	_, err := Start(install(t, "2"))
	require.ErrorContains(t, err, "Plugin version: 2, Client versions: [1]")
}
