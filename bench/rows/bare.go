package rows

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/coppice/coppice/bench/rig"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/e2e/stack"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// export copies a session's files into a plain directory on the host.
func export(b *rig.Bench, id, dir string) error {
	untar := exec.CommandContext(b.Ctx, "sh", "-ec", `mkdir -p "$0"; tar --extract --numeric-owner --directory="$0"; sync -f "$0"`, dir)
	untar.Stderr = os.Stderr
	archive, err := untar.StdinPipe()
	if err != nil {
		return err
	}
	if err := untar.Start(); err != nil {
		return err
	}
	pack := &v1.Command{User: "root", Args: []string{"tar", "--create", "--one-file-system", "--directory=/", "."}}
	_, err = b.Run(b.Ctx, id, pack, client.Streams{Stdout: archive})
	return errors.Join(err, archive.Close(), untar.Wait())
}

// baseFiles returns a directory with the base template's files. It is removed with the stack.
func baseFiles(b *rig.Bench) (string, error) {
	dir := filepath.Join(filepath.Dir(b.DataDir), "base")
	if _, err := os.Stat(dir); err == nil {
		return dir, nil
	}
	id, err := b.Create(&v1.CreateSessionRequest{})
	if err != nil {
		return "", err
	}
	return dir, errors.Join(export(b, id, dir), b.Remove(id))
}

// bundle makes an OCI bundle.
func bundle(b *rig.Bench, root string, args ...string) (string, error) {
	dir, err := b.Scratch()
	if err != nil {
		return "", err
	}
	spec, err := json.Marshal(specs.Spec{
		Version: specs.Version, Root: &specs.Root{Path: root},
		Process: &specs.Process{Args: args, Cwd: "/", Env: []string{"PATH=/usr/bin", "HOME=/root"}, User: specs.User{UID: 1000, GID: 1000}},
		Mounts: []specs.Mount{
			{Destination: "/proc", Type: "proc", Source: "proc"}, {Destination: "/dev", Type: "tmpfs", Source: "tmpfs"},
		},
		Linux: &specs.Linux{Namespaces: []specs.LinuxNamespace{
			{Type: specs.PIDNamespace}, {Type: specs.IPCNamespace}, {Type: specs.UTSNamespace}, {Type: specs.MountNamespace}, {Type: specs.NetworkNamespace},
		}},
	})
	return dir, errors.Join(err, os.WriteFile(filepath.Join(dir, "config.json"), spec, 0o600))
}

// bare is a sandbox run by runsc alone. It has no network and no control groups, which is runsc's
// fastest mode. As in a session, its writes go to the disk.
type bare struct {
	ctx    context.Context
	bundle string
	id     string
}

func startBare(b *rig.Bench, root string) (bare, error) {
	dir, err := bundle(b, root, "sleep", "infinity")
	if err != nil {
		return bare{}, err
	}
	sandbox := bare{ctx: context.WithoutCancel(b.Ctx), bundle: dir, id: "first"}
	b.Later(sandbox.remove)
	return sandbox, errors.Join(sandbox.create(), sandbox.do("start"))
}

// inBare runs all samples in one idle sandbox with the base template's files.
func inBare(do func(bare) (time.Duration, error)) setup {
	return func(b *rig.Bench) (sample, error) {
		root, err := baseFiles(b)
		if err != nil {
			return nil, err
		}
		sandbox, err := startBare(b, root)
		return func() (time.Duration, error) { return do(sandbox) }, err
	}
}

func runsc(ctx context.Context, dir string, args ...string) *exec.Cmd {
	return exec.CommandContext(ctx, stack.Bin("runsc"), slices.Concat([]string{"--root", filepath.Join(dir, "runsc"), "--network=none", "--ignore-cgroups"}, args)...)
}

func (s bare) command(args ...string) *exec.Cmd {
	return runsc(s.ctx, s.bundle, append([]string{"--overlay2=none"}, args...)...)
}

func (s bare) do(args ...string) error { return runCommand(s.command(append(args, s.id)...)) }

// create has no output to read, since the sandbox would hold it open.
func (s bare) create() error { return s.command("create", "--bundle", s.bundle, s.id).Run() }

func (s bare) execCommand(args ...string) *exec.Cmd {
	return s.command(append([]string{"exec", "--user=1000:1000", s.id}, args...)...)
}

func (s bare) exec(args ...string) error { return runCommand(s.execCommand(args...)) }

func (s bare) execTrue() error { return s.exec("true") }

func (s bare) image() string { return filepath.Join(s.bundle, "image") }

func (s bare) checkpoint() error {
	return s.do("checkpoint", "--leave-running", "--image-path", s.image())
}

func (s bare) restore() error {
	return s.do("restore", "--detach", "--bundle", s.bundle, "--image-path", s.image())
}

func (s bare) remove() error { return errors.Join(s.do("delete", "--force"), os.RemoveAll(s.image())) }

func runCommand(cmd *exec.Cmd) error {
	var complaint strings.Builder
	cmd.Stderr = &complaint
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("%s: %w: %s", cmd, err, &complaint)
	}
	return nil
}
