// Package docker runs a real Docker engine with roots of its own, from the files that
// `scripts/unpack-debian docker` leaves in .tools/.
package docker

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/coppice/coppice/e2e/stack"
)

// Engine has its mounts, with its /run, in a namespace that ends with it.
type Engine struct {
	// Dir holds its files, and is where scripts run.
	Dir string
	// Name is unique on the machine, for what the engine cannot keep to itself: control groups.
	Name string
	// Root is where the caller sees the engine's mounts.
	Root string
	// Env is the environment of scripts.
	Env []string

	cmd  *exec.Cmd
	life io.Closer
}

// Tool is the path of one of the engine's files, such as debian.tar or usr/sbin/runc.
func Tool(name string) string { return filepath.Join(stack.Checkout(), ".tools", "docker", name) }

// Start starts an engine. With networks it writes firewall rules into the caller's network
// namespace, which must not be the host's. Without, it has a namespace of its own.
func Start(ctx context.Context, dir string, networks bool) (*Engine, error) {
	tools := filepath.Dir(Tool(""))
	e := &Engine{Dir: dir, Name: "cop" + strings.ToLower(rand.Text()[:8]), Env: []string{
		"PATH=" + strings.Join([]string{Tool("usr/bin"), Tool("usr/sbin"), tools, os.Getenv("PATH")}, ":"),
		"HOME=" + dir, "DOCKER_HOST=unix://" + dir + "/docker.sock", "TOOLS=" + tools,
	}}
	err := errors.Join(
		e.Write("daemon.json", fmt.Sprintf(`{"data-root": "%[1]s/data", "exec-root": "%[1]s/exec", "pidfile": "%[1]s/docker.pid",
			"hosts": ["unix://%[1]s/docker.sock"], "deprecated-key-path": "%[1]s/key.json", "containerd": "%[1]s/containerd.sock", "iptables": %[3]t,
			"cgroup-parent": "/%[2]s", "exec-opts": ["native.cgroupdriver=cgroupfs"], "ip-forward": false, "bridge": "none"}`, dir, e.Name, networks)),
		e.Write("containerd.toml", fmt.Sprintf(`version = 2
			root = "%[1]s/containerd"
			disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
			grpc.address = "%[1]s/containerd.sock"`, dir)))
	if err != nil {
		return nil, err
	}

	// Mounts are shared as systemd leaves them, but with nothing outside.
	e.cmd = e.Command(`mount --make-rprivate /; mount -t tmpfs -o mode=755 run /run; mount --make-rshared /
		exec >engine.log 2>&1
		containerd --config containerd.toml & containerd=$!
		trap 'kill $containerd; wait' EXIT
		dockerd --config-file daemon.json & dockerd=$!
		read -r _ || true
		kill $dockerd; wait $dockerd`)
	if e.cmd.SysProcAttr = (&syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNS, Setpgid: true}); !networks {
		e.cmd.SysProcAttr.Cloneflags |= syscall.CLONE_NEWNET
	}
	if e.life, err = e.cmd.StdinPipe(); err != nil {
		return nil, err
	}
	if err := e.cmd.Start(); err != nil {
		return nil, err
	}
	e.Root = fmt.Sprintf("/proc/%d/root", e.cmd.Process.Pid)
	if err := stack.Eventually(ctx, time.Minute, func() error { _, err := e.Run("docker version"); return err }); err != nil {
		return nil, errors.Join(err, e.Close())
	}
	return e, nil
}

// Close stops the engine, and removes its control groups.
func (e *Engine) Close() error {
	if err := errors.Join(e.life.Close(), e.cmd.Wait(), e.removeControlGroups()); err != nil {
		log, _ := e.Run("tail -n 30 engine.log")
		return fmt.Errorf("stop Docker's engine: %w\n%s", err, log)
	}
	return nil
}

func (e *Engine) removeControlGroups() (err error) {
	for _, group := range ControlGroups(e.Name) {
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

// ControlGroups finds a group at the top of each hierarchy.
func ControlGroups(name string) (found []string) {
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

// Write writes a file under Dir.
func (e *Engine) Write(name, text string) error {
	path := filepath.Join(e.Dir, name)
	return errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), 0o644))
}

// Command prepares a script that has the engine's tools.
func (e *Engine) Command(script string) *exec.Cmd {
	cmd := exec.Command("bash", "-euo", "pipefail", "-c", script)
	cmd.Dir, cmd.Env = e.Dir, e.Env
	return cmd
}

// Run runs such a script, and returns its output.
func (e *Engine) Run(script string) (string, error) {
	var complaint strings.Builder
	cmd := e.Command(script)
	cmd.Stderr = &complaint
	output, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%s: %w\n%s%s", script, err, output, &complaint)
	}
	return strings.TrimSpace(string(output)), err
}
