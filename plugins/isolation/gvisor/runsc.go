package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sync/singleflight"
)

var sandboxFlags = []string{
	// runsc moves its control socket to /run if the path is long. This one never is.
	"--root=/proc/self/cwd",
	"--ignore-cgroups",
	// The guest daemon keeps each command in a group of its own.
	"--in-sandbox-cgroup=v2",
	// Writes go to the disk image, where snapshots find them.
	"--overlay2=none",
	"--network=sandbox",
	"--net-raw",
	// The guest can dial the channel. A socket bound on the host could not be saved.
	"--host-uds=open",
	"--allow-suid",
	// As on Linux, nothing in the guest can kill its PID 1.
	"--signal-unkillable-policy=linux",
	// Otherwise a restore closes connections to the gateway cleanly, and a truncated response looks
	// complete. The node resets them instead.
	"--allow-connected-on-save",
	// checkpointInfo is checked instead, so that a later driver can change the spec.
	"--restore-spec-validation=ignore",
	// The sentry ends without waiting for the driver to close its connection.
	"--control-rpc-stop-timeout=0",
	// This bounds the panic log.
	"--traceback=single",
}

// runsc looks for its sidecars in a directory beside it.
const runscName, sidecarDir = "runsc", "gvisor-bin"

// runsc finds builds of gVisor, and notices when one is replaced.
type runsc struct {
	settings settings

	computing singleflight.Group

	mu    sync.Mutex
	known map[string]*installation
}

type installation struct {
	path          string
	platform      string
	version       string
	files         [2]fileVersion
	compatibility map[string]string
	probed        atomic.Bool
}

func (r *runsc) locate() (string, error) {
	name := r.settings.Runsc
	if name == "" {
		self, err := os.Executable()
		if err != nil {
			return "", err
		}
		name = filepath.Join(filepath.Dir(self), "runsc")
		if _, err := os.Stat(name); err != nil {
			name = "runsc"
		}
	}
	path, err := exec.LookPath(name)
	if err != nil {
		return "", fmt.Errorf("gVisor is not installed (%w): put runsc and its gvisor-bin folder beside the plugin, or give its path in the setting `runsc`", err)
	}
	if path, err = filepath.Abs(path); err != nil {
		return "", err
	}
	return filepath.EvalSymlinks(path)
}

// find returns the build in dir, or the installed one if dir is empty.
func (r *runsc) find(dir string) (_ *installation, err error) {
	path := filepath.Join(dir, runscName)
	if dir == "" {
		if path, err = r.locate(); err != nil {
			return nil, err
		}
	}
	found := &installation{path: path, platform: r.settings.Platform}
	for i, program := range found.programs() {
		if found.files[i], err = versionOf(program); err != nil {
			return nil, fmt.Errorf("%s is too old or incomplete (%w): install a release that has a gvisor-bin folder", path, err)
		}
	}
	r.mu.Lock()
	known := r.known[path]
	r.mu.Unlock()
	if known != nil && known.files == found.files {
		return known, nil
	}
	// This is slow, and must not block sandboxes that use another build.
	computed, err, _ := r.computing.Do(path, func() (any, error) {
		if err := errors.Join(found.computeCompatibility(), found.readVersion()); err != nil {
			return nil, err
		}
		r.mu.Lock()
		defer r.mu.Unlock()
		r.known[path] = found
		return found, nil
	})
	if err != nil {
		return nil, err
	}
	return computed.(*installation), nil
}

// programs returns the two binaries that a checkpoint's format depends on.
func (i *installation) programs() []string {
	return []string{i.path, filepath.Join(filepath.Dir(i.path), sidecarDir, "gvisor_sentry")}
}

func (i *installation) computeCompatibility() error {
	build, err := digestFiles(i.programs()...)
	if err != nil {
		return err
	}
	// These are the features that a restore checks. Those in /proc/cpuinfo vary with the kernel.
	listed, err := exec.Command(i.path, "cpu-features").Output()
	if err != nil {
		return fmt.Errorf("%s cpu-features: %w", i.path, err)
	}
	features := strings.Split(strings.TrimSpace(string(listed)), ",")
	slices.Sort(features)
	cpu := sha256.Sum256([]byte(strings.Join(features, ",")))
	i.compatibility = map[string]string{
		"driver":   "gvisor",
		"build":    build,
		"cpu":      fmt.Sprintf("%s-%x", runtime.GOARCH, cpu[:8]),
		"platform": i.platform,
	}
	return nil
}

// command prepares a runsc command for a sandbox. If the plugin dies, the command runs to
// completion and keeps holding the lock.
func (i *installation) command(ctx context.Context, s sandbox, held lock, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, i.path, slices.Concat(sandboxFlags, []string{"--platform=" + i.platform}, args, []string{s.id})...)
	cmd.Dir = s.dir
	cmd.Env = []string{}
	// runsc's children do not inherit the lock, since it gives them a different descriptor 3.
	cmd.ExtraFiles = []*os.File{held.file}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	return cmd
}
