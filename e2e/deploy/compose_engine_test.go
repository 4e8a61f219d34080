//go:build deploy

package deploy

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/testbed"
)

// dockerEngine is a real engine with roots of its own. Its firewall rules are those of the
// tests' network namespace, and its mounts, with its /run, are in a namespace that ends with it.
type dockerEngine struct {
	t   *testing.T
	dir string
	// name is unique on the machine, for what the engine cannot keep to itself: control groups.
	name string
	// root is where the test sees the engine's files.
	root string
	env  []string
}

func startDockerEngine(t *testing.T) *dockerEngine {
	e := &dockerEngine{t: t, dir: testbed.Dir(t), name: "cop" + strings.ToLower(rand.Text()[:8])}
	tools := filepath.Join(stack.Checkout(), ".tools")
	e.env = []string{
		fmt.Sprintf("PATH=%[1]s/docker/usr/bin:%[1]s/docker/usr/sbin:%[1]s:%s", tools, os.Getenv("PATH")),
		"HOME=" + e.dir, "DOCKER_HOST=unix://" + e.dir + "/docker.sock", "TOOLS=" + tools,
	}
	e.write("daemon.json", fmt.Sprintf(`{"data-root": "%[1]s/data", "exec-root": "%[1]s/exec", "pidfile": "%[1]s/docker.pid",
		"hosts": ["unix://%[1]s/docker.sock"], "deprecated-key-path": "%[1]s/key.json", "containerd": "%[1]s/containerd.sock",
		"cgroup-parent": "/%[2]s", "exec-opts": ["native.cgroupdriver=cgroupfs"], "ip-forward": false, "bridge": "none"}`, e.dir, e.name))
	e.write("containerd.toml", fmt.Sprintf(`version = 2
		root = "%[1]s/containerd"
		disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
		grpc.address = "%[1]s/containerd.sock"`, e.dir))

	require.FileExists(t, tools+"/docker/debian.tar", "`make test-deploy` provides the engine")
	e.must(`mkdir -p .docker/cli-plugins; ln -s "$TOOLS/docker-compose" .docker/cli-plugins`)

	// Mounts are shared as systemd leaves them, but with nothing outside.
	cmd := e.command(`mount --make-rprivate /; mount -t tmpfs -o mode=755 run /run; mount --make-rshared /
		exec >engine.log 2>&1
		containerd --config containerd.toml & containerd=$!
		trap 'kill $containerd; wait' EXIT
		dockerd --config-file daemon.json & dockerd=$!
		read -r _ || true
		kill $dockerd; wait $dockerd`)
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNS, Setpgid: true}
	life, err := cmd.StdinPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	e.root = fmt.Sprintf("/proc/%d/root", cmd.Process.Pid)
	t.Cleanup(func() {
		if err := errors.Join(life.Close(), cmd.Wait(), e.removeControlGroups()); err != nil {
			log, _ := e.try("tail -n 30 engine.log")
			t.Errorf("stop the engine: %v\n%s", err, log)
		}
	})
	require.NoError(t, stack.Eventually(t.Context(), time.Minute, func() error {
		_, err := e.try("docker version")
		return err
	}))
	return e
}

func (e *dockerEngine) removeControlGroups() (err error) {
	for _, group := range controlGroups(e.name) {
		var dirs []string
		err = errors.Join(err, filepath.WalkDir(group, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.IsDir() {
				dirs = append(dirs, path)
			}
			return err
		}))
		for _, dir := range slices.Backward(dirs) {
			err = errors.Join(err, os.Remove(dir))
		}
	}
	return err
}

// controlGroups finds a group at the top of each hierarchy.
func controlGroups(name string) (found []string) {
	unified, _ := filepath.Glob("/sys/fs/cgroup/" + name)
	split, _ := filepath.Glob("/sys/fs/cgroup/*/" + name)
	for _, path := range append(unified, split...) {
		// A hierarchy with two controllers has a link for each.
		if resolved, _ := filepath.EvalSymlinks(path); resolved == path {
			found = append(found, path)
		}
	}
	return found
}

func (e *dockerEngine) write(name, text string) {
	require.NoError(e.t, os.MkdirAll(filepath.Dir(filepath.Join(e.dir, name)), 0o755))
	require.NoError(e.t, os.WriteFile(filepath.Join(e.dir, name), []byte(text), 0o644))
}

func (e *dockerEngine) command(script string) *exec.Cmd {
	cmd := exec.Command("bash", "-euo", "pipefail", "-c", script)
	cmd.Dir, cmd.Env = e.dir, e.env
	return cmd
}

// try runs a script that has the engine's tools, and returns its output.
func (e *dockerEngine) try(script string) (string, error) {
	var complaint strings.Builder
	cmd := e.command(script)
	cmd.Stderr = &complaint
	output, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%s: %w\n%s%s", script, err, output, &complaint)
	}
	return strings.TrimSpace(string(output)), err
}

func (e *dockerEngine) must(script string) string {
	e.t.Helper()
	output, err := e.try(script)
	require.NoError(e.t, err)
	return output
}
