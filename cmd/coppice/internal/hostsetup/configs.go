package hostsetup

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/coppice/coppice/cmd/coppice/internal/stack"
	"github.com/coppice/coppice/internal/config"
)

// setLocalAddresses points conf at the stack's own sockets and directories.
func setLocalAddresses(s *stack.Stack, conf *config.Config) {
	if s.Runs(*conf, stack.Redis) {
		conf.Redis = config.Redis{URL: s.OwnRedisURL(), Mode: "standalone"}
	}
	conf.Scheduler.FleetListen = s.Address(stack.Scheduler)
	conf.Scheduler.ApprovalListen = "unix:" + s.RuntimePath("sock", "holds", "rpc.sock")
	if conf.Node.Listen = ""; s.Runs(*conf, stack.Node) {
		conf.Node.Listen = s.Address(stack.Node)
	}
	conf.Node.VolumeDir = s.Volume().Mountpoint
	conf.Node.RunDir = s.RuntimePath("node")
	conf.Node.Cgroup = "coppice-" + filepath.Base(s.RuntimeDir)
	conf.Snapshotter.Listen = s.Address(stack.Snapshotter)
	conf.Snapshotter.StateDir = s.StateDir(stack.Snapshotter)
	conf.Gateway.Listen = s.Address(stack.Gateway)
	conf.Gateway.WireListen = "unix:" + s.RuntimePath("sock", stack.Gateway.Name, "wire.sock")
	conf.Credentials.Listen = s.Address(stack.Credentials)
	conf.Credentials.SchedulerListen = "unix:" + s.RuntimePath("sock", "secrets", "rpc.sock")
	conf.Credentials.StateDir = s.StateDir(stack.Credentials)
}

// shareEgressCAs copies the operator's CA certificates to where the gateway can read them.
func shareEgressCAs(s *stack.Stack, conf *config.Gateway) error {
	originals := conf.CAFiles
	conf.CAFiles = nil
	for i, path := range originals {
		roots, err := os.ReadFile(path)
		if err != nil {
			return fmt.Errorf("read a certificate authority for egress: %w", err)
		}
		shared := s.RuntimePath(fmt.Sprintf("egress-ca-%d-%s", i+1, filepath.Base(path)))
		if err := stack.WriteFile(shared, onlyCertificates(roots), stack.Owner{Mode: 0o644}); err != nil {
			return err
		}
		conf.CAFiles = append(conf.CAFiles, shared)
	}
	return nil
}

// writeConfigs writes the full configuration for the operator, and a copy for each service. A
// copy omits other services' plugin settings and, where it is not needed, Redis's URL, because
// those may contain secrets.
func writeConfigs(s *stack.Stack, whole config.Config, ids stack.Identity) error {
	err := writeYAML(s.DataPath("run", "config.yaml"), whole, stack.Owner{Mode: 0o600})
	for _, v := range s.ServicesFor(whole) {
		if v == stack.Redis {
			continue
		}
		conf := whole
		conf.Fleet.IdentityFile = filepath.Join(s.StateDir(v), stack.CertificateFile)
		if v != stack.Scheduler && v != stack.Credentials {
			conf.Redis.URL = ""
		}
		if v != stack.Node {
			conf.PluginDir, conf.Node.Drivers = s.RuntimePath("bin"), nil
		}
		conf.Plugins = maps.Clone(whole.Plugins)
		maps.DeleteFunc(conf.Plugins, func(key string, _ config.Launch) bool {
			kind, _, _ := strings.Cut(key, "-")
			return map[string]*stack.Service{"isolation": stack.Node, "storage": stack.Snapshotter, "vault": stack.Credentials}[kind] != v
		})
		if v != stack.Snapshotter {
			conf.Snapshotter.Storage.Settings, conf.Snapshotter.PreviousStorage.Settings = nil, nil
		}
		if v != stack.Credentials {
			conf.Credentials.Vault.Settings, conf.Credentials.PreviousVault.Settings = nil, nil
		}
		err = errors.Join(err, writeYAML(s.PrivatePath(v, "config.yaml"), conf, ids.ReadableBy(v)))
	}
	return err
}

func writeYAML(path string, conf config.Config, to stack.Owner) error {
	text, err := yaml.Marshal(conf)
	if err != nil {
		return err
	}
	return stack.WriteFile(path, text, to)
}
