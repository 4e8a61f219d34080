package stack

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/testbed"
)

// TestServicesAreReadiedForAnotherSupervisor covers the commands. `make test-deploy` runs
// whole deployments with them.
func TestServicesAreReadiedForAnotherSupervisor(t *testing.T) {
	t.Parallel()
	dir := testbed.Dir(t)
	s, err := open(filepath.Join(dir, "data"), io.Discard, io.Discard)
	require.NoError(t, err)
	// The checkout may be closed to others.
	for _, name := range []string{"coppice", "coppice-credentials", "coppice-snapshotter", "coppice-scheduler", "coppice-edge", "coppice-node", "coppice-guest", "coppice-storage-local", "coppice-vault-local"} {
		if os.Link(testbed.Bin(t, name), filepath.Join(dir, name)) != nil {
			program, err := os.ReadFile(testbed.Bin(t, name))
			require.NoError(t, err)
			require.NoError(t, os.WriteFile(filepath.Join(dir, name), program, 0o755))
		}
	}
	s.self = filepath.Join(dir, "coppice")
	r := rig{s, t}
	t.Cleanup(func() { r.must("service", "release") })

	key, keyFile, file := r.must("service", "new-key"), filepath.Join(dir, "platform.key"), filepath.Join(dir, "config.yaml")
	require.NoError(t, os.WriteFile(keyFile, []byte(key+"\r\n"), 0o600))
	require.NoError(t, os.WriteFile(file, []byte("scheduler: {platform_key_file: "+keyFile+"}\nsnapshotter: {storage: {name: local, settings: {dir: "+dir+"}}}"), 0o600))
	const firstID = lowestID + idRange
	prepare := []string{"service", "prepare", "--config", file, "--fleet", ":7421", "--listen", ":7420", "--api-address", "coppice.example.com:443", "--first-id", strconv.Itoa(firstID)}

	require.Contains(t, r.refused(prepare...), "may not enter "+dir)
	require.NoError(t, os.Chmod(dir, 0o711))
	require.Contains(t, r.refused("service", "check", "redis"), "has not run here")
	r.must(prepare...)

	given, err := os.ReadFile(s.private(edge, "api.key"))
	require.NoError(t, err)
	require.Equal(t, key+"\n", string(given))
	pair, err := readPair(s.private(scheduler, "cert.pem"), s.private(scheduler, "key.pem"))
	require.NoError(t, err)
	name, err := certifiedName(pair, "coppice.example.com")
	require.NoError(t, err)
	require.Equal(t, "coppice.example.com", name)

	require.Contains(t, r.refused("service", "check", "credentials"), "does not answer")
	require.Contains(t, r.refused("service", "run", "node"), "not for the node")
	require.Contains(t, r.refused("service", "run", "nod"), "use one of")
	require.Contains(t, r.refused(append(prepare, "--first-id", "5000")...), "cannot change")
	require.Contains(t, r.refused("up"), "run one by one")
	require.Contains(t, r.refused("down"), "run one by one")

	for _, v := range []*service{redis, credentials} {
		cmd := r.command("service", "run", v.name)
		require.NoError(t, cmd.Start())
		t.Cleanup(func() { _, _ = cmd.Process.Signal(syscall.SIGTERM), cmd.Wait() })
		require.Eventually(t, func() bool { return r.command("service", "check", v.name).Run() == nil }, patience, 50*time.Millisecond)
		process, err := os.Stat("/proc/" + strconv.Itoa(cmd.Process.Pid))
		require.NoError(t, err)
		require.EqualValues(t, firstID+v.number, process.Sys().(*syscall.Stat_t).Uid)
	}
	r.must(prepare...)
	r.must("service", "check", "credentials")
	require.Contains(t, r.refused("service", "release"), "stop its services first")
}

// Containers start as their users, so these files repeat what `calls` says.
func TestComposeAndTheManualHaveEachServicesIDs(t *testing.T) {
	read := func(path string) string {
		text, err := os.ReadFile("../../../../" + path)
		require.NoError(t, err)
		return string(text)
	}
	var compose struct {
		Services map[string]struct {
			User   string
			Groups []string `yaml:"group_add"`
		}
	}
	require.NoError(t, yaml.Unmarshal([]byte(read("deploy/compose/compose.yaml")), &compose))
	ids := identity{FirstID: 2000000000}
	require.Equal(t, 2, strings.Count(read("deploy/compose/entrypoints/coppice"), fmt.Sprint("--first-id ", ids.FirstID)), "for control and for a node")
	for _, v := range []*service{credentials, snapshotter, scheduler, gateway, edge} {
		user := new(stack).program(v, ids, config.Default()).User
		var groups, offsets []string
		for _, group := range user.Groups {
			groups, offsets = append(groups, fmt.Sprint(group)), append(offsets, fmt.Sprint(" N+", int(group)-ids.FirstID))
		}
		require.Equal(t, fmt.Sprint(user.Uid, ":", user.Gid), compose.Services[v.name].User)
		require.ElementsMatch(t, groups, compose.Services[v.name].Groups, v.name)
		require.Contains(t, read("docs/services.md"), fmt.Sprintf("| %s | N+%d |%s |", v.name, v.number, strings.Join(offsets, ",")))
	}
}
