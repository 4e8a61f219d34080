package host

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/hostsetup"
	"github.com/coppice/coppice/cmd/coppice/internal/stack"
	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/testbed"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func TestSessionsSurviveWhateverStopsTheStack(t *testing.T) {
	r := newHarness(t)
	r.must(r.upArgs("", "--detach")...)
	stillRunning := r.startProcess()

	pid := r.pid("supervisor")
	r.must("up", "--detach")
	require.Equal(t, pid, r.pid("supervisor"))
	require.Contains(t, r.refused("up"), "already running")

	conf, err := r.Config()
	require.NoError(t, err)
	for _, v := range stack.Services {
		old := r.pid(v.Name)
		r.kill(v.Name)
		require.Eventually(t, func() bool { return r.pid(v.Name) != old && r.Process(v, stack.Identity{}, conf).Serving() }, timeout, stack.PollInterval, v.Name)
	}
	stillRunning()

	orphan := r.pid("redis")
	r.kill("supervisor")
	require.Eventually(t, func() bool { return !alive(orphan) }, timeout, stack.PollInterval)
	require.Contains(t, r.refused(r.upArgs("drivers: {gvisor: {nonsense: 1}}", "--detach")...), "sandboxes live on")
	r.must(r.upArgs("", "--detach")...)
	stillRunning()

	r.kill("supervisor")
	r.must("down")
	r.requireNothingLeft()

	// A power cut leaves this where /run is on a disk.
	require.NoError(t, os.MkdirAll(r.RuntimePath("volume"), 0o755))
	for _, path := range []string{r.StartedMarker(), r.RuntimeLock(), r.DataPath("run", "supervisor.pid")} {
		require.NoError(t, os.WriteFile(path, []byte("1"), 0o600))
	}
	r.must(r.upArgs("", "--detach")...)
	stillRunning()
}

func TestForegroundOverTLS(t *testing.T) {
	r := newHarness(t)
	// The certificate is the stack's own, as it would be off loopback.
	require.NoError(t, os.Mkdir(r.DataDir, 0o755))
	pair, _, err := hostsetup.APICertificate(r.Stack, config.TLS{}, "127.0.0.1")
	require.NoError(t, err)
	settings := r.DataPath("mine.yaml")
	require.NoError(t, errors.Join(
		os.WriteFile(r.DataPath("cert"), pair.Cert, 0o600),
		os.WriteFile(r.DataPath("key"), pair.Key, 0o600),
		os.WriteFile(settings, fmt.Appendf(nil, "node: {pool_size: 0}\nscheduler: {tls: {cert_file: %q, key_file: %q}}", r.DataPath("cert"), r.DataPath("key")), 0o600),
	))

	up := r.command("up", "--listen", "127.0.0.1:0", "--config", settings)
	stderr, err := up.StderrPipe()
	require.NoError(t, err)
	require.NoError(t, up.Start())
	t.Cleanup(func() { _ = up.Process.Kill() })
	lines, said := bufio.NewScanner(stderr), ""
	for !strings.Contains(said, "Ctrl-C") {
		require.True(t, lines.Scan(), said)
		said += lines.Text() + "\n"
	}

	access, err := client.StackConfig(r.DataDir)
	require.NoError(t, err)
	require.NotEmpty(t, access.CAFile)
	require.Contains(t, said, access.Addr)
	access.CAFile = r.DataPath("ca.pem")
	api, err := client.New(access)
	require.NoError(t, err)
	defer api.Close()
	created, err := api.Sessions.CreateSession(t.Context(), &coppicev1.CreateSessionRequest{})
	require.NoError(t, err)

	require.NoError(t, up.Process.Signal(syscall.SIGINT))
	rest, err := io.ReadAll(stderr)
	require.NoError(t, err)
	require.NoError(t, up.Wait(), "%s", rest)
	require.Contains(t, string(rest), "Suspended "+created.GetSession().GetId())
	r.requireNothingLeft()
}

func TestEachServiceReachesOnlyWhatItNeeds(t *testing.T) {
	r := newHarness(t)
	r.must(r.upArgs("", "--detach")...)
	ids, err := r.ReadIdentity()
	require.NoError(t, err)
	require.Regexp(t, "^cpk_[0-9a-f]{40}$", ids.APIKey)

	for _, v := range stack.Services {
		process, err := os.Stat(fmt.Sprintf("/proc/%d", r.pid(v.Name)))
		require.NoError(t, err)
		require.Equal(t, v == stack.Node, process.Sys().(*syscall.Stat_t).Uid == 0, v.Name)
		if v == stack.Node {
			continue
		}
		can := func(test, path string) bool {
			cmd := exec.Command("test", test, path)
			cmd.Dir, cmd.SysProcAttr = "/", &syscall.SysProcAttr{Credential: r.Process(v, ids, config.Default()).User}
			return cmd.Run() == nil
		}
		require.Equal(t, v == stack.Snapshotter, can("-x", r.Volume().Mountpoint), v.Name)
		for _, other := range stack.Services {
			require.Equal(t, (v == other && v != stack.Edge) || v.MayCall(other), can("-w", r.Socket(other)), "%s to %s", v.Name, other.Name)
			require.Equal(t, v == other, can("-x", r.StateDir(other)), "%s to %s", v.Name, other.Name)
			require.Equal(t, v == other, can("-x", r.PrivatePath(other, "")), "%s to %s", v.Name, other.Name)
		}
	}
	env, err := os.Stat(r.DataPath("client.env"))
	require.NoError(t, err)
	require.EqualValues(t, 0o600, env.Mode())
	require.EqualValues(t, 4242, env.Sys().(*syscall.Stat_t).Uid)

	var result diagnosis
	require.NoError(t, json.Unmarshal([]byte(r.must("doctor", "--json")), &result))
	require.True(t, result.OK)
	require.NotEmpty(t, result.Boundary)

	require.NoError(t, os.Rename(r.DataDir, r.DataDir+".moved"))
	require.Contains(t, r.refused("down", "--data-dir", r.DataDir+".moved"), "under another path")
	r.must("down", "--force")
	r.requireNothingLeft()
}

func TestAServiceThatCannotStartFailsUp(t *testing.T) {
	r := newHarness(t)
	said := r.refused(r.upArgs("drivers: {gvisor: {nonsense: 1}}", "--detach", "--isolation", "gvisor")...)
	require.Contains(t, said, "node could not start")
	require.Contains(t, said, "nonsense")
	r.requireNothingLeft()
}

func TestANamedDriverHasNoFallback(t *testing.T) {
	r := newHarness(t)
	said := r.refused(r.upArgs("drivers: {firecracker: {firecracker: /missing}}", "--detach", "--isolation", "firecracker")...)
	require.Contains(t, said, "firecracker cannot be used")
	r.requireNothingLeft()
}

func TestARefusedUpChangesNothing(t *testing.T) {
	r := newHarness(t)
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer taken.Close()

	for _, verb := range []string{"up", "doctor"} {
		require.Contains(t, r.refused(verb, "--listen", taken.Addr().String()), "already in use")
		require.Contains(t, r.refused(verb, "--listen", "7420"), "HOST:PORT")
		require.Contains(t, r.refused(verb, "--listen", "127.0.0.1:0", "--isolation", "none"), "not installed")
	}
	require.Contains(t, r.refused(r.upArgs("pool_sizes: 1")...), "pool_sizes")
	require.Contains(t, r.refused(r.upArgs("}\nplugins: {storage-locl: {}")...), "coppice-storage-locl is not installed")
	require.Contains(t, r.refused("up", "--volume-size", "1M"), "at least")

	reachable := testbed.Dir(t)
	require.NoError(t, os.Chmod(reachable, 0o777))
	testbed.Run(t, "install", r.Executable, reachable)
	asNobody := exec.Command(filepath.Join(reachable, "coppice"), "up", "--data-dir", filepath.Join(reachable, "d"))
	asNobody.Dir, asNobody.SysProcAttr = "/", &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
	said, err := asNobody.CombinedOutput()
	require.Error(t, err)
	require.Contains(t, string(said), "sudo")
	require.NoDirExists(t, filepath.Join(reachable, "d"))

	said, err = r.command("down").CombinedOutput()
	require.NoError(t, err)
	require.Empty(t, said)
	require.NoDirExists(t, r.DataDir)
}
