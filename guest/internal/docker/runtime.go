package docker

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/guest/internal/machine"
)

const runtimeName = "runc"

// runRuntime prepares a container or a process of one, and then replaces this process with runc.
func runRuntime(args []string) error {
	runtime.LockOSThread() // The thread that is traced must be the one that executes runc.
	runc, err := findRuntime()
	if err != nil {
		return err
	}
	if err := prepare(args); err != nil {
		report(flagValue(args, "--log"), err)
		return err
	}
	return os.NewSyscallError("exec "+runc[0], unix.Exec(runc[0], append(runc, args...), os.Environ()))
}

// findRuntime returns the path of runc or its equivalent, and flags for it.
func findRuntime() ([]string, error) {
	runc, err := findOriginal(runtimeName)
	if !machine.IsGVisor() {
		return []string{runc}, err
	}
	// runc fails if the sandbox is paused between the creation of a container and its start.
	if crun, err := findOriginal("crun"); err == nil {
		return []string{crun}, nil
	}
	// This flag makes runc carry on when it cannot attach its filter for devices.
	return []string{runc, "--rootless=true"}, err
}

func prepare(args []string) error {
	if dir := flagValue(args, "--bundle"); dir != "" {
		// containerd creates containers, and BuildKit runs the steps of builds.
		return bundle(dir).prepare(slices.Contains(args, "run"))
	}
	if process := flagValue(args, "--process"); process != "" {
		// containerd runs runc in the container's bundle.
		dir, err := os.Getwd()
		if err != nil {
			return err
		}
		return bundle(dir).prepareExec(process)
	}
	return nil
}

// bundle is the directory that describes a container to runc. It is in memory, and Docker removes it
// with the container's last process.
type bundle string

func (b bundle) path(name string) string { return filepath.Join(string(b), name) }

func (b bundle) prepare(buildStep bool) error {
	var spec specs.Spec
	return edit(b.path("config.json"), &spec, func() error {
		if spec.Process == nil || spec.Linux == nil {
			return errors.New("the container has no process, or is not for Linux")
		}
		if err := b.mountTrust(&spec); err != nil {
			return err
		}
		spec.Process.Env = withTrust(spec.Process.Env)
		if !machine.IsGVisor() {
			return nil
		}
		if resources := spec.Linux.Resources; resources != nil {
			resources.BlockIO = nil // Docker always names this controller, which gVisor lacks.
		}
		return b.shareNetwork(&spec, buildStep)
	})
}

func (b bundle) prepareExec(path string) error {
	var process specs.Process
	return edit(path, &process, func() error {
		process.Env = withTrust(process.Env)
		return b.traceIfShared()
	})
}

// flagValue returns the argument after a flag, or "".
func flagValue(args []string, flag string) string {
	if i := slices.Index(args, flag); i >= 0 && i+1 < len(args) {
		return args[i+1]
	}
	return ""
}

// report writes an error to runc's log, where Docker looks for the reason of a failure.
func report(path string, cause error) {
	if file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600); err == nil {
		defer file.Close()
		_ = json.NewEncoder(file).Encode(map[string]string{"level": "error", "msg": cause.Error()})
	}
}

// edit reads a JSON file into value, and writes it back after a change.
func edit(path string, value any, change func() error) error {
	if err := load(path, value); err != nil {
		return err
	}
	if err := change(); err != nil {
		return err
	}
	return save(path, value)
}

func load(path string, value any) error {
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	return json.Unmarshal(text, value)
}

func save(path string, value any) error {
	text, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return os.WriteFile(path, text, 0o600)
}
