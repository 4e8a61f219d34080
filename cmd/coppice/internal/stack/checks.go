package stack

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/coppice/coppice/cmd/coppice/internal/stack/host"
	"github.com/coppice/coppice/cmd/coppice/internal/stack/volume"
	"github.com/coppice/coppice/internal/baseimage"
	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/pluginhost"
	contract "github.com/coppice/coppice/plugins"
	"github.com/coppice/coppice/plugins/isolation"
)

// check says what it found, or fails with what to do.
type check struct {
	name string
	run  func() (string, error)
}

// checks are what `up` insists on and `doctor` shows.
func (s *stack) checks(conf config.Config) []check {
	return append(s.hostChecks(conf), check{"address", func() (string, error) { return s.checkAddress(conf) }})
}

// hostChecks hold also while the services run.
func (s *stack) hostChecks(conf config.Config) []check {
	list := []check{{"root", host.Root}}
	if s.runs(conf, node) {
		list = append(list, check{"btrfs", host.Btrfs}, check{"loop devices", host.Loop}, check{"control groups", host.Cgroups}, check{"free space", s.checkSpace})
	}
	return append(list,
		check{"programs", func() (string, error) {
			return host.Programs(s.runs(conf, redis), s.runs(conf, node), s.buildsImage(conf))
		}},
		check{"installation", func() (string, error) { return s.checkInstallation(conf) }},
		check{"stack", s.checkState},
		check{"role", func() (string, error) { return s.checkRole(conf) }},
	)
}

func (s *stack) preflight(conf config.Config) error {
	return cmp.Or(s.checkNotApart(), runChecks(s.checks(conf)))
}

func runChecks(checks []check) error {
	var problems []error
	for _, check := range checks {
		_, err := check.run()
		problems = append(problems, err)
	}
	return errors.Join(problems...)
}

func (s *stack) buildsImage(conf config.Config) bool {
	return s.offersBase(conf) && conf.Node.BaseImage == "" && !exists(baseimage.Path(baseimage.CacheDir))
}

func (s *stack) checkInstallation(conf config.Config) (string, error) {
	if name := conf.Node.Isolation; name != "auto" {
		if path := pluginhost.Path(conf.PluginDir, isolation.Contract, name); !exists(path) {
			return "", fmt.Errorf("the isolation driver %q is not installed in %s: pass --isolation auto", name, conf.PluginDir)
		}
	}
	if err := checkPluginNames(conf); err != nil {
		return "", err
	}
	for _, path := range append(s.unprivilegedPrograms(conf), s.installed(node.executable()), conf.Node.GuestPath) {
		info, err := os.Stat(path)
		if err != nil {
			return "", fmt.Errorf("%w: Coppice's programs belong side by side, as `make build` and `make install` leave them, and other plugins in plugin_dir", err)
		}
		if info.Mode()&0o001 == 0 {
			return "", fmt.Errorf("the services run as users of their own, who may not run %s: run `chmod a+rx` on Coppice's programs", path)
		}
	}
	return filepath.Dir(s.self), nil
}

// checkPluginNames keeps a slip in a name from leaving the real plugin without its pin. One
// that is chosen need not be installed here, since a fleet's hosts may share their settings.
func checkPluginNames(conf config.Config) error {
	chosen := []string{"storage-" + conf.Snapshotter.Storage.Name, "vault-" + conf.Credentials.Vault.Name}
	for key := range conf.Plugins {
		kind, name, _ := strings.Cut(key, "-")
		if !slices.Contains(chosen, key) && !exists(pluginhost.Path(conf.PluginDir, contract.Contract{Kind: kind}, name)) {
			return fmt.Errorf("plugins.%s is set, but coppice-%[1]s is not installed: correct the name, or remove the setting", key)
		}
	}
	return nil
}

func (s *stack) checkSpace() (string, error) {
	// A stack that has filled its disk must come up, for sessions to be removed.
	if s.volume().Exists() {
		return host.Space(s.dataDir, 0)
	}
	return host.Space(s.dataDir, 2*volume.MinSize)
}

func (s *stack) checkState() (string, error) {
	if err := s.checkNotAliased(); err != nil {
		return "", err
	}
	switch _, err := s.readIdentity(); {
	case errors.Is(err, fs.ErrNotExist) && s.mayHaveSandboxes() && s.apart():
		return "", fmt.Errorf("%s was moved or removed while it had sandboxes: put it back, or run `coppice service release`", s.dataDir)
	case errors.Is(err, fs.ErrNotExist) && s.mayHaveSandboxes():
		return "", fmt.Errorf("%s was moved or removed while its stack was up: put it back, or run `coppice down --force`", s.dataDir)
	case errors.Is(err, fs.ErrNotExist):
		return "none yet in " + s.dataDir, nil
	case err != nil:
		return "", err
	case s.apart():
		return "its services run one by one, in " + s.dataDir, nil
	case s.running():
		return "running in " + s.dataDir, nil
	case s.mayHaveSandboxes():
		return "its supervisor died: `coppice up` adopts its sandboxes, and `coppice down` suspends them", nil
	}
	return "down, in " + s.dataDir, nil
}

func (s *stack) checkNotAliased() error {
	if !exists(s.runtimeDir) && held(s.dataLock()) {
		return fmt.Errorf("the stack in %s was started under another path: pass that one as --data-dir", s.dataDir)
	}
	return nil
}

func (s *stack) checkAddress(conf config.Config) (string, error) {
	if s.running() || s.apart() {
		conf, err := s.effective()
		return ownAddress(conf), err
	}
	asked := ownAddress(conf)
	return asked + " is free", claimAddresses(&conf)
}

func ownAddress(conf config.Config) string {
	if conf.Fleet.Joined() {
		return conf.Fleet.NodeListen
	}
	return conf.Scheduler.Listen
}
