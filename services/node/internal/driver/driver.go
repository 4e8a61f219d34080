// Package driver chooses the node's isolation driver.
package driver

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/compat"
	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/pluginhost"
	"github.com/coppice/coppice/plugins/isolation"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
	"github.com/coppice/coppice/services/node/internal/volume"
)

// Driver is a running isolation plugin that works on this host.
type Driver struct {
	isolationv1.IsolationServiceClient
	*isolationv1.Capabilities
	Name string
	// Reason says why the driver was chosen.
	Reason string
	Host   compat.Host
	// BootDigest changes when the driver's boot files, such as its kernel, change.
	BootDigest string
	// Runtime is the installed runtime build, if the driver names one.
	Runtime *isolationv1.Runtime
	Close   func()
}

// Choose starts the configured driver, or for "auto" the strongest driver that works.
// inUse is the driver of the sandboxes that the node already has, if any.
func Choose(ctx context.Context, settings config.Config, vol *volume.Volume, inUse string) (*Driver, error) {
	wanted := settings.Node.Isolation
	switch {
	case wanted == "auto" && inUse == "":
		return strongest(ctx, settings, vol)
	case wanted == "auto":
		return start(ctx, settings, vol, inUse)
	case inUse != "" && inUse != wanted:
		return nil, fmt.Errorf("sessions on this node run under %s: start with that driver and suspend them before you change to %s", inUse, wanted)
	default:
		return start(ctx, settings, vol, wanted)
	}
}

func strongest(ctx context.Context, settings config.Config, vol *volume.Volume) (*Driver, error) {
	var rejected []string
	for _, name := range config.AutoDrivers {
		driver, err := start(ctx, settings, vol, name)
		if err == nil {
			driver.Reason = strings.Join(append([]string{driver.Reason}, rejected...), "; ")
			return driver, nil
		}
		rejected = append(rejected, err.Error())
	}
	return nil, errors.New("no isolation driver works on this host: " + strings.Join(rejected, "; "))
}

func start(ctx context.Context, settings config.Config, vol *volume.Volume, name string) (*Driver, error) {
	spec := pluginhost.Find(settings, isolation.Contract, config.Plugin{Name: name, Settings: settings.Node.Drivers[name]}, vol.DriverDir(name))
	if _, err := os.Stat(spec.Path); err != nil {
		return nil, fmt.Errorf("%s cannot be used: its plugin is not installed", name)
	}
	plugin, err := pluginhost.Start(spec)
	if err != nil {
		return nil, err
	}
	client := isolationv1.NewIsolationServiceClient(plugin)
	description, err := client.Describe(ctx, &isolationv1.DescribeRequest{})
	if description.GetHealth() != isolationv1.Health_HEALTH_HEALTHY {
		plugin.Close()
		return nil, fmt.Errorf("%s cannot be used: %s%s", name, description.GetReason(), status.Convert(err).Message())
	}
	return &Driver{
		IsolationServiceClient: client,
		Capabilities:           description.GetCapabilities(),
		Name:                   name,
		Reason:                 description.GetReason(),
		Host:                   compat.Host{Key: description.GetCompatibility(), MountsDisk: description.GetCapabilities().GetMountsDisk()},
		BootDigest:             description.GetBootDigest(),
		Runtime:                description.GetRuntime(),
		Close:                  plugin.Close,
	}, nil
}
