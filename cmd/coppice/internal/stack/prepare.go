package stack

import (
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"

	"github.com/docker/go-units"
	"github.com/google/renameio/v2"
	"go.yaml.in/yaml/v3"

	"github.com/coppice/coppice/cmd/coppice/internal/stack/mounts"
	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/pluginhost"
	"github.com/coppice/coppice/internal/textfile"
	contract "github.com/coppice/coppice/plugins"
)

// owner is who may do what with a file.
type owner struct {
	user, group int
	mode        os.FileMode
}

// prepare builds the runtime directory, around what live sandboxes use of it.
func (s *stack) prepare(conf config.Config, volumeSize int64) error {
	ids, err := s.ensureIdentity()
	if err != nil {
		return err
	}
	if err := s.makeDirs(ids, conf); err != nil {
		return err
	}
	if s.runs(conf, node) {
		if err := s.prepareVolume(ids, volumeSize, &conf.Scheduler.DefaultSize); err != nil {
			return err
		}
	}
	// Programs are bound one by one, since their directory may be closed to others.
	for _, path := range s.unprivilegedPrograms(conf) {
		if err := s.expose(path, s.runtime("bin", filepath.Base(path))); err != nil {
			return err
		}
	}
	s.wire(&conf)
	if err := s.shareRoots(&conf.Gateway); err != nil {
		return err
	}
	if s.runs(conf, scheduler) {
		if err := s.adoptKeys(&ids, conf.Scheduler); err != nil {
			return err
		}
		if err := s.grantAccess(&conf, ids); err != nil {
			return err
		}
	}
	return s.writeConfigs(conf, ids)
}

func (s *stack) prepareVolume(ids identity, size int64, usual *config.Size) error {
	if err := s.volume().Mount(size); err != nil {
		return err
	}
	if err := makeDir(s.volume().Mountpoint, owner{0, ids.group(node), 0o750}); err != nil {
		return err
	}
	return fitToHost(usual, s.volume().Mountpoint)
}

func (s *stack) makeDirs(ids identity, conf config.Config) error {
	err := os.MkdirAll(s.runtimeDir, 0o755)
	if errors.Is(err, fs.ErrNotExist) {
		// Another stack, going down, removed the empty parent at that instant.
		err = os.MkdirAll(s.runtimeDir, 0o755)
	}
	err = errors.Join(err,
		mounts.RemoveTree(s.runtime("bin")),
		os.MkdirAll(s.runtime("bin"), 0o755),
		os.MkdirAll(s.data("log"), 0o700),
		os.MkdirAll(s.data("state"), 0o711))
	if err == nil {
		err = s.expose(s.data("state"), s.runtime("state"))
	}
	for _, v := range s.servicesOf(conf) {
		if err != nil {
			break
		}
		own := owner{ids.user(v), ids.group(v), 0o700}
		// Root writes here, so the service must not be able to plant links.
		readable := owner{0, ids.group(v), 0o750}
		if v == node {
			readable = own
		}
		err = errors.Join(
			makeDir(s.stateDir(v), own),
			makeDir(s.private(v, ""), readable),
			makeDir(s.private(v, "tmp"), own),
			makeDir(filepath.Dir(s.socket(v)), owner{ids.user(v), ids.callers(v), 0o710}))
	}
	if err != nil {
		return err
	}
	// The gateway may ask the scheduler for approvals, but not report to it as a node.
	return makeDir(s.runtime("sock", "holds"), owner{ids.user(scheduler), ids.group(gateway), 0o710})
}

// unprivilegedPrograms lists the programs of Coppice that do not run as root.
func (s *stack) unprivilegedPrograms(conf config.Config) []string {
	var paths []string
	plugins := func(kind string, chosen ...config.Plugin) {
		for _, plugin := range chosen {
			if plugin.Name != "" {
				paths = append(paths, pluginhost.Path(conf.PluginDir, contract.Contract{Kind: kind}, plugin.Name))
			}
		}
	}
	plugins("storage", conf.Snapshotter.Storage, conf.Snapshotter.PreviousStorage)
	if s.runs(conf, credentials) {
		plugins("vault", conf.Credentials.Vault, conf.Credentials.PreviousVault)
		// Organisations' own keys need these, and the stack does not.
		for _, name := range []string{"aws", "hashicorp"} {
			if exists(pluginhost.Path(conf.PluginDir, contract.Contract{Kind: "vault"}, name)) {
				plugins("vault", config.Plugin{Name: name})
			}
		}
	}
	for _, v := range s.servicesOf(conf) {
		if v != redis && v != node {
			paths = append(paths, s.installed(v.executable()))
		}
	}
	slices.Sort(paths)
	return slices.Compact(paths)
}

// fitToHost shrinks the default size to what this one node can run.
func fitToHost(size *config.Size, volume string) error {
	var stat syscall.Statfs_t
	if err := syscall.Statfs(volume, &stat); err != nil {
		return err
	}
	size.CPUs = min(size.CPUs, uint32(runtime.NumCPU()))
	size.Disk = min(size.Disk, config.Bytes(stat.Blocks*uint64(stat.Bsize)/units.MiB*units.MiB))
	return nil
}

// wire gives conf the stack's own addresses and paths.
func (s *stack) wire(conf *config.Config) {
	if s.runs(*conf, redis) {
		conf.Redis = config.Redis{URL: s.ownRedis(), Mode: "standalone"}
	}
	conf.Scheduler.FleetListen = s.address(scheduler)
	conf.Scheduler.ApprovalListen = "unix:" + s.runtime("sock", "holds", "rpc.sock")
	if conf.Node.Listen = ""; s.runs(*conf, node) {
		conf.Node.Listen = s.address(node)
	}
	conf.Node.VolumeDir = s.volume().Mountpoint
	conf.Node.RunDir = s.runtime("node")
	conf.Node.Cgroup = "coppice-" + filepath.Base(s.runtimeDir)
	conf.Snapshotter.Listen = s.address(snapshotter)
	conf.Snapshotter.StateDir = s.stateDir(snapshotter)
	conf.Gateway.Listen = s.address(gateway)
	conf.Gateway.WireListen = "unix:" + s.runtime("sock", gateway.name, "wire.sock")
	conf.Credentials.Listen = s.address(credentials)
	conf.Credentials.StateDir = s.stateDir(credentials)
}

// shareRoots copies the operator's certificates to where services can read them.
func (s *stack) shareRoots(conf *config.Gateway) error {
	originals := conf.CAFiles
	conf.CAFiles = nil
	for i, path := range originals {
		roots, err := os.ReadFile(path)
		if err != nil {
			return fmt.Errorf("read a certificate authority for egress: %w", err)
		}
		shared := s.runtime(fmt.Sprintf("egress-ca-%d-%s", i+1, filepath.Base(path)))
		if err := writeFile(shared, onlyCertificates(roots), owner{mode: 0o644}); err != nil {
			return err
		}
		conf.CAFiles = append(conf.CAFiles, shared)
	}
	return nil
}

// onlyCertificates leaves out the private key that a PEM file may hold too.
func onlyCertificates(text []byte) (certificates []byte) {
	for block, rest := pem.Decode(textfile.Decode(text)); block != nil; block, rest = pem.Decode(rest) {
		if block.Type == "CERTIFICATE" {
			certificates = append(certificates, pem.EncodeToMemory(block)...)
		}
	}
	return certificates
}

// writeConfigs writes the whole for the operator, and a copy for each service
// without the others' plugin settings and Redis's URL, which may hold secrets.
func (s *stack) writeConfigs(whole config.Config, ids identity) error {
	err := writeYAML(s.data("run", "config.yaml"), whole, owner{mode: 0o600})
	for _, v := range s.servicesOf(whole) {
		if v == redis {
			continue
		}
		conf := whole
		conf.Fleet.IdentityFile = filepath.Join(s.stateDir(v), certificateFile)
		if v != scheduler && v != credentials {
			conf.Redis.URL = ""
		}
		if v != node {
			conf.PluginDir, conf.Node.Drivers = s.runtime("bin"), nil
		}
		conf.Plugins = maps.Clone(whole.Plugins)
		maps.DeleteFunc(conf.Plugins, func(key string, _ config.Launch) bool {
			kind, _, _ := strings.Cut(key, "-")
			return map[string]*service{"isolation": node, "storage": snapshotter, "vault": credentials}[kind] != v
		})
		if v != snapshotter {
			conf.Snapshotter.Storage.Settings, conf.Snapshotter.PreviousStorage.Settings = nil, nil
		}
		if v != credentials {
			conf.Credentials.Vault.Settings, conf.Credentials.PreviousVault.Settings = nil, nil
		}
		err = errors.Join(err, writeYAML(s.private(v, "config.yaml"), conf, owner{0, ids.group(v), 0o640}))
	}
	return err
}

func writeYAML(path string, conf config.Config, to owner) error {
	text, err := yaml.Marshal(conf)
	if err != nil {
		return err
	}
	return writeFile(path, text, to)
}

func writeFile(path string, data []byte, to owner) error {
	file, err := renameio.NewPendingFile(path, renameio.WithTempDir(filepath.Dir(path)), renameio.WithStaticPermissions(to.mode))
	if err != nil {
		return err
	}
	defer func() { _ = file.Cleanup() }()
	if err := file.Chown(to.user, to.group); err != nil {
		return err
	}
	if _, err := file.Write(data); err != nil {
		return err
	}
	return file.CloseAtomicallyReplace()
}

func makeDir(path string, to owner) error {
	if err := os.MkdirAll(path, 0o755); err != nil {
		return err
	}
	return errors.Join(os.Chown(path, to.user, to.group), os.Chmod(path, to.mode))
}
