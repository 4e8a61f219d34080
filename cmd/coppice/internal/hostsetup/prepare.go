// Package hostsetup gets a host ready for a stack's services, and cleans up after them. A start
// calls Preflight, Provision and Prepare, in that order. A stop calls DestroySandboxes and
// Teardown.
package hostsetup

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"syscall"

	"github.com/docker/go-units"

	"github.com/coppice/coppice/cmd/coppice/internal/stack"
	"github.com/coppice/coppice/cmd/coppice/internal/stack/mounts"
	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/pluginhost"
	contract "github.com/coppice/coppice/plugins"
)

// Prepare creates the runtime directory, mounts the volume, and writes each service's settings
// and keys. It does not disturb running sandboxes.
func Prepare(s *stack.Stack, conf config.Config, opts Options) error {
	ids, err := s.EnsureIdentity(opts.FirstID)
	if err != nil {
		return err
	}
	if err := makeDirs(s, ids, conf); err != nil {
		return err
	}
	if s.Runs(conf, stack.Node) {
		if err := prepareVolume(s, ids, opts.VolumeSize, &conf.Scheduler.DefaultSize); err != nil {
			return err
		}
	}
	// Each program is exposed separately, because the services' users may have no access to its directory.
	for _, path := range UnprivilegedPrograms(s, conf) {
		if err := expose(s, path, s.RuntimePath("bin", filepath.Base(path))); err != nil {
			return err
		}
	}
	setLocalAddresses(s, &conf)
	if err := shareEgressCAs(s, &conf.Gateway); err != nil {
		return err
	}
	if s.Runs(conf, stack.Scheduler) {
		if err := useConfiguredKeys(s, &ids, conf.Scheduler); err != nil {
			return err
		}
		if err := writeAPICredentials(s, &conf, ids, opts.APIAddress); err != nil {
			return err
		}
	}
	return writeConfigs(s, conf, ids)
}

func prepareVolume(s *stack.Stack, ids stack.Identity, size int64, defaultSize *config.Size) error {
	if err := s.Volume().Mount(size); err != nil {
		return err
	}
	if err := stack.MakeDir(s.Volume().Mountpoint, stack.Owner{Group: ids.Group(stack.Node), Mode: 0o750}); err != nil {
		return err
	}
	return fitToHost(defaultSize, s.Volume().Mountpoint)
}

func makeDirs(s *stack.Stack, ids stack.Identity, conf config.Config) error {
	err := os.MkdirAll(s.RuntimeDir, 0o755)
	if errors.Is(err, fs.ErrNotExist) {
		// Another stack that was going down has just removed the empty parent.
		err = os.MkdirAll(s.RuntimeDir, 0o755)
	}
	err = errors.Join(err,
		mounts.RemoveTree(s.RuntimePath("bin")),
		os.MkdirAll(s.RuntimePath("bin"), 0o755),
		os.MkdirAll(s.DataPath("log"), 0o700),
		os.MkdirAll(s.DataPath("state"), 0o711))
	if err == nil {
		err = expose(s, s.DataPath("state"), s.RuntimePath("state"))
	}
	for _, v := range s.ServicesFor(conf) {
		if err != nil {
			break
		}
		own := ids.OwnedBy(v, 0o700)
		// Root writes here, so the service must not be able to plant links.
		readable := stack.Owner{Group: ids.Group(v), Mode: 0o750}
		if v == stack.Node {
			readable = own
		}
		err = errors.Join(
			stack.MakeDir(s.StateDir(v), own),
			stack.MakeDir(s.PrivatePath(v, ""), readable),
			stack.MakeDir(s.PrivatePath(v, "tmp"), own),
			stack.MakeDir(filepath.Dir(s.Socket(v)), stack.Owner{User: ids.User(v), Group: ids.SocketGroup(v), Mode: 0o710}))
	}
	if err != nil {
		return err
	}
	return errors.Join(
		// The gateway may call the scheduler, but not report to it as a node.
		stack.MakeDir(s.RuntimePath("sock", "holds"), stack.Owner{User: ids.User(stack.Scheduler), Group: ids.Group(stack.Gateway), Mode: 0o710}),
		// Only the scheduler may change secrets and get the audit log's key.
		stack.MakeDir(s.RuntimePath("sock", "secrets"), stack.Owner{User: ids.User(stack.Credentials), Group: ids.Group(stack.Scheduler), Mode: 0o710}))
}

// expose makes source appear at target. An unsupervised stack uses a symbolic link, which needs
// no privilege and works in every container. Otherwise it is a bind mount, which works even if
// the services cannot enter source's parent directories.
func expose(s *stack.Stack, source, target string) error {
	if s.Unsupervised() {
		if err := os.Symlink(source, target); !errors.Is(err, fs.ErrExist) {
			return err
		}
		return nil
	}
	if mounts.At(target) {
		return nil
	}
	return mounts.Bind(source, target)
}

// UnprivilegedPrograms lists the programs of Coppice that do not run as root.
func UnprivilegedPrograms(s *stack.Stack, conf config.Config) []string {
	var paths []string
	plugins := func(kind string, chosen ...config.Plugin) {
		for _, plugin := range chosen {
			if plugin.Name != "" {
				paths = append(paths, pluginhost.Path(conf.PluginDir, contract.Contract{Kind: kind}, plugin.Name))
			}
		}
	}
	plugins("storage", conf.Snapshotter.Storage, conf.Snapshotter.PreviousStorage)
	if s.Runs(conf, stack.Credentials) {
		plugins("vault", conf.Credentials.Vault, conf.Credentials.PreviousVault)
		// These are optional: only organisations that bring their own key need them.
		for _, name := range []string{"aws", "hashicorp"} {
			if stack.Exists(pluginhost.Path(conf.PluginDir, contract.Contract{Kind: "vault"}, name)) {
				plugins("vault", config.Plugin{Name: name})
			}
		}
	}
	for _, v := range s.ServicesFor(conf) {
		if v != stack.Redis && v != stack.Node {
			paths = append(paths, s.InstalledPath(v.Program()))
		}
	}
	slices.Sort(paths)
	return slices.Compact(paths)
}

// fitToHost shrinks the default size to what this one node can run.
func fitToHost(size *config.Size, mountpoint string) error {
	var stat syscall.Statfs_t
	if err := syscall.Statfs(mountpoint, &stat); err != nil {
		return err
	}
	size.CPUs = min(size.CPUs, uint32(runtime.NumCPU()))
	size.Disk = min(size.Disk, config.Bytes(stat.Blocks*uint64(stat.Bsize)/units.MiB*units.MiB))
	return nil
}
