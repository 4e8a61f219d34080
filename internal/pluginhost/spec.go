package pluginhost

import (
	"crypto/sha256"
	"encoding/hex"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/hashicorp/go-plugin"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/plugins"
)

// Spec says which plugin to run, and how.
type Spec struct {
	Contract plugins.Contract
	Path     string
	// SHA256, if set, is the checksum that the binary must have.
	SHA256   string
	Settings map[string]any
	// StateDir is created if it is missing.
	StateDir string
	// Env is the plugin's whole environment, apart from PATH and TMPDIR.
	Env []string
}

// Find returns the Spec of the chosen plugin, according to the configuration.
func Find(conf config.Config, contract plugins.Contract, choice config.Plugin, stateDir string) Spec {
	key := contract.Kind + "-" + choice.Name
	spec := Spec{Contract: contract, Path: Path(conf.PluginDir, contract, choice.Name), SHA256: conf.Plugins[key].SHA256, Settings: choice.Settings, StateDir: stateDir}
	if key == "storage-s3" {
		spec.Env = AWSEnv()
	}
	for name, value := range conf.Plugins[key].Env {
		spec.Env = append(spec.Env, name+"="+value)
	}
	return spec
}

// Path returns the path of a plugin's binary: in dir, or else next to the running program.
func Path(dir string, contract plugins.Contract, name string) string {
	file := "coppice-" + contract.Kind + "-" + name
	for _, dir := range []string{dir, config.Default().PluginDir} {
		if _, err := os.Stat(filepath.Join(dir, file)); err == nil {
			return filepath.Join(dir, file)
		}
	}
	return filepath.Join(dir, file)
}

// AWSEnv is the part of this process's environment that AWS's credential chain reads.
func AWSEnv() []string {
	return slices.DeleteFunc(os.Environ(), func(variable string) bool { return !strings.HasPrefix(variable, "AWS_") })
}

// secureConfig must be called for each start, because go-plugin never resets the hash.
func (s Spec) secureConfig() *plugin.SecureConfig {
	if s.SHA256 == "" {
		return nil
	}
	sum, _ := hex.DecodeString(s.SHA256) // An invalid checksum matches no binary.
	return &plugin.SecureConfig{Checksum: sum, Hash: sha256.New()}
}
