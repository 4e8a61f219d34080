package host

import (
	"crypto/tls"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/cmd/coppice/internal/stack"
	"github.com/coppice/coppice/internal/testbed"
)

// This covers the commands. `make test-deploy` runs whole deployments with them.
func TestServiceCommands(t *testing.T) {
	t.Parallel()
	dir := testbed.Dir(t)
	s, err := stack.Open(filepath.Join(dir, "data"), io.Discard)
	require.NoError(t, err)
	// The checkout may be closed to others.
	for _, name := range []string{"coppice", "coppice-credentials", "coppice-snapshotter", "coppice-scheduler", "coppice-edge", "coppice-node", "coppice-guest", "coppice-storage-local", "coppice-vault-local"} {
		if os.Link(testbed.Bin(t, name), filepath.Join(dir, name)) != nil {
			program, err := os.ReadFile(testbed.Bin(t, name))
			require.NoError(t, err)
			require.NoError(t, os.WriteFile(filepath.Join(dir, name), program, 0o755))
		}
	}
	s.Executable = filepath.Join(dir, "coppice")
	r := harness{s, t}
	t.Cleanup(func() { r.must("service", "release") })

	key, keyFile, file := r.must("service", "new-key"), filepath.Join(dir, "platform.key"), filepath.Join(dir, "config.yaml")
	require.NoError(t, os.WriteFile(keyFile, []byte(key+"\r\n"), 0o600))
	require.NoError(t, os.WriteFile(file, []byte("scheduler: {platform_key_file: "+keyFile+"}\nsnapshotter: {storage: {name: local, settings: {dir: "+dir+"}}}"), 0o600))
	const firstID = 0x7ff0_0000 // Above the range that stacks pick from.
	prepare := []string{"service", "prepare", "--config", file, "--fleet", ":7421", "--listen", ":7420", "--api-address", "coppice.example.com:443", "--first-id", strconv.Itoa(firstID)}

	require.Contains(t, r.refused(prepare...), "may not enter "+dir)
	require.NoError(t, os.Chmod(dir, 0o711))
	require.Contains(t, r.refused("service", "check", "redis"), "has not run here")
	r.must(prepare...)

	given, err := os.ReadFile(s.PrivatePath(stack.Edge, "api.key"))
	require.NoError(t, err)
	require.Equal(t, key+"\n", string(given))
	pair, err := tls.LoadX509KeyPair(s.PrivatePath(stack.Scheduler, "cert.pem"), s.PrivatePath(stack.Scheduler, "key.pem"))
	require.NoError(t, err)
	require.NoError(t, pair.Leaf.VerifyHostname("coppice.example.com"))

	require.Contains(t, r.refused("service", "check", "credentials"), "does not answer")
	require.Contains(t, r.refused("service", "run", "node"), "not for the node")
	require.Contains(t, r.refused("service", "run", "nod"), "use one of")
	require.Contains(t, r.refused(append(prepare, "--first-id", "5000")...), "cannot change")
	require.Contains(t, r.refused("up"), "run one by one")
	require.Contains(t, r.refused("down"), "run one by one")

	for offset, v := range []*stack.Service{stack.Redis, stack.Credentials} {
		cmd := r.command("service", "run", v.Name)
		require.NoError(t, cmd.Start())
		t.Cleanup(func() { _, _ = cmd.Process.Signal(syscall.SIGTERM), cmd.Wait() })
		require.Eventually(t, func() bool { return r.command("service", "check", v.Name).Run() == nil }, timeout, 50*time.Millisecond)
		process, err := os.Stat("/proc/" + strconv.Itoa(cmd.Process.Pid))
		require.NoError(t, err)
		require.EqualValues(t, firstID+offset, process.Sys().(*syscall.Stat_t).Uid)
	}
	r.must(prepare...)
	r.must("service", "check", "credentials")
	require.Contains(t, r.refused("service", "release"), "stop its services first")
}
