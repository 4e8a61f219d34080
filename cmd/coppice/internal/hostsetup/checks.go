package hostsetup

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/coppice/coppice/cmd/coppice/internal/hostsetup/prereq"
	"github.com/coppice/coppice/cmd/coppice/internal/stack"
	"github.com/coppice/coppice/cmd/coppice/internal/stack/volume"
	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/pluginhost"
	contract "github.com/coppice/coppice/plugins"
	"github.com/coppice/coppice/plugins/isolation"
)

// Check is one precondition of running a stack.
type Check struct {
	Name string
	// Run describes what it found, or fails with an error that says how to fix it.
	Run func() (string, error)
}

// Checks lists what `up` requires and `doctor` shows.
func Checks(s *stack.Stack, conf config.Config) []Check {
	return append(hostChecks(s, conf), Check{"address", func() (string, error) { return checkAddress(s, conf) }})
}

func hostChecks(s *stack.Stack, conf config.Config) []Check {
	list := []Check{{"root", func() (string, error) { return "running as root", stack.RequireRoot() }}}
	if s.Runs(conf, stack.Node) {
		list = append(list, Check{"page size", prereq.PageSize}, Check{"btrfs", prereq.Btrfs}, Check{"loop devices", prereq.Loop},
			Check{"control groups", prereq.Cgroups}, Check{"free space", func() (string, error) { return checkSpace(s) }})
	}
	return append(list,
		Check{"programs", func() (string, error) {
			return prereq.Programs(s.Runs(conf, stack.Redis), s.Runs(conf, stack.Node), buildsImage(s, conf))
		}},
		Check{"versions", func() (string, error) {
			return prereq.Versions(s.Runs(conf, stack.Redis), s.Runs(conf, stack.Node), buildsImage(s, conf))
		}},
		Check{"installation", func() (string, error) { return checkInstallation(s, conf) }},
		Check{"stack", func() (string, error) { return checkState(s) }},
		Check{"role", func() (string, error) { return checkRole(s, conf) }},
	)
}

// Preflight runs all of Checks, and reports every failure.
func Preflight(s *stack.Stack, conf config.Config) error {
	return cmp.Or(s.CheckSupervised(), runChecks(Checks(s, conf)))
}

func runChecks(list []Check) error {
	var problems []error
	for _, c := range list {
		_, err := c.Run()
		problems = append(problems, err)
	}
	return errors.Join(problems...)
}

func checkInstallation(s *stack.Stack, conf config.Config) (string, error) {
	if name := conf.Node.Isolation; name != "auto" {
		if path := pluginhost.Path(conf.PluginDir, isolation.Contract, name); !stack.Exists(path) {
			return "", fmt.Errorf("the isolation driver %q is not installed in %s: pass --isolation auto", name, conf.PluginDir)
		}
	}
	if err := checkPluginNames(conf); err != nil {
		return "", err
	}
	for _, path := range append(UnprivilegedPrograms(s, conf), s.InstalledPath(stack.Node.Program()), conf.Node.GuestPath) {
		info, err := os.Stat(path)
		if err != nil {
			return "", fmt.Errorf("%w: Coppice's programs belong side by side, as `make build` and `make install` leave them, and other plugins in plugin_dir", err)
		}
		if info.Mode()&0o001 == 0 {
			return "", fmt.Errorf("the services run as users of their own, who may not run %s: run `chmod a+rx` on Coppice's programs", path)
		}
	}
	return filepath.Dir(s.Executable), nil
}

// checkPluginNames catches a misspelt key under `plugins`, which would leave the real plugin
// without its pinned checksum. A configured plugin need not be installed here, because the hosts
// of a fleet may share one settings file.
func checkPluginNames(conf config.Config) error {
	chosen := []string{"storage-" + conf.Snapshotter.Storage.Name, "vault-" + conf.Credentials.Vault.Name}
	for key := range conf.Plugins {
		kind, name, _ := strings.Cut(key, "-")
		if !slices.Contains(chosen, key) && !stack.Exists(pluginhost.Path(conf.PluginDir, contract.Contract{Kind: kind}, name)) {
			return fmt.Errorf("plugins.%s is set, but coppice-%[1]s is not installed: correct the name, or remove the setting", key)
		}
	}
	return nil
}

func checkSpace(s *stack.Stack) (string, error) {
	// A stack that has filled its disk must still start, so that sessions can be deleted.
	if s.Volume().Exists() {
		return prereq.Space(s.DataDir, 0)
	}
	return prereq.Space(s.DataDir, 2*volume.MinSize)
}

func checkState(s *stack.Stack) (string, error) {
	if err := s.CheckNotAliased(); err != nil {
		return "", err
	}
	switch _, err := s.ReadIdentity(); {
	case errors.Is(err, fs.ErrNotExist) && s.MayHaveSandboxes() && s.Unsupervised():
		return "", fmt.Errorf("%s was moved or removed while it had sandboxes: put it back, or run `coppice service release`", s.DataDir)
	case errors.Is(err, fs.ErrNotExist) && s.MayHaveSandboxes():
		return "", fmt.Errorf("%s was moved or removed while its stack was up: put it back, or run `coppice down --force`", s.DataDir)
	case errors.Is(err, fs.ErrNotExist):
		return "none yet in " + s.DataDir, nil
	case err != nil:
		return "", err
	case s.Unsupervised():
		return "its services run one by one, in " + s.DataDir, nil
	case s.Running():
		return "running in " + s.DataDir, nil
	case s.MayHaveSandboxes():
		return "its supervisor died: `coppice up` adopts its sandboxes, and `coppice down` suspends them", nil
	}
	return "down, in " + s.DataDir, nil
}

func checkAddress(s *stack.Stack, conf config.Config) (string, error) {
	if s.Running() || s.Unsupervised() {
		conf, err := s.Config()
		return ownAddress(conf), err
	}
	requested := ownAddress(conf)
	return requested + " is free", ResolveAddresses(&conf)
}

func ownAddress(conf config.Config) string {
	if conf.Fleet.Joined() {
		return conf.Fleet.NodeListen
	}
	return conf.Scheduler.Listen
}

// CheckHost runs the checks that also pass while the services are running.
func CheckHost(s *stack.Stack, conf config.Config) error { return runChecks(hostChecks(s, conf)) }
