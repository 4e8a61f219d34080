package checks

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/coppice/coppice/internal/baseimage"
	"github.com/coppice/coppice/internal/config"
)

// input is what Run reads.
type input struct {
	TimeoutScale float64
	// Settings is a configuration file.
	Settings map[string]any
}

// Input returns the standard input for Run. Of the operator's settings it keeps those of isolation,
// so that the checks never learn of the operator's Redis, storage, vault or fleet.
func Input(configFile, isolation string, timeoutScale float64) ([]byte, error) {
	conf, err := config.Read(configFile)
	if err != nil {
		return nil, err
	}
	conf.Node.Isolation = cmp.Or(isolation, conf.Node.Isolation)
	if err := conf.Check(); err != nil {
		return nil, err
	}
	// The checks use the base template's programs, which the operator's own image may lack.
	if built, found := baseimage.Find(); found {
		conf.Node.BaseImage = built
	} else if conf.Node.BaseImage == "" {
		return nil, errors.New("the base template has not been built on this host, and the self-test downloads nothing: " +
			"run `coppice up` once, or name a copy of its image in node.base_image")
	} else if _, err := os.Stat(conf.Node.BaseImage); err != nil {
		return nil, fmt.Errorf("node.base_image: %w", err)
	}
	for _, path := range []*string{&conf.PluginDir, &conf.Node.GuestPath, &conf.Node.BaseImage} {
		if *path, err = filepath.Abs(*path); err != nil {
			return nil, err
		}
	}
	maps.DeleteFunc(conf.Plugins, func(key string, _ config.Launch) bool { return !strings.HasPrefix(key, "isolation-") })
	return yaml.Marshal(input{TimeoutScale: timeoutScale, Settings: map[string]any{
		"plugin_dir": conf.PluginDir,
		"plugins":    conf.Plugins,
		"node": map[string]any{
			"isolation":     conf.Node.Isolation,
			"drivers":       conf.Node.Drivers,
			"guest_path":    conf.Node.GuestPath,
			"base_image":    conf.Node.BaseImage,
			"guest_timeout": time.Duration(float64(conf.Node.GuestTimeout) * timeoutScale),
			// The harness of the tests would otherwise fix the pool's size.
			"pool_growth": config.Default().Node.PoolGrowth,
		},
	}})
}
