package hostsetup

import (
	"cmp"
	"errors"
	"path/filepath"

	"github.com/coppice/coppice/internal/config"
)

// Options is what the command line says about the stack to set up.
type Options struct {
	ConfigFile string
	// These override the settings that have similar names.
	Listen, EdgeListen, FleetListen string
	Isolation, NodeID               string
	Join                            []string
	// EgressResolve and EgressCAFiles are added to the gateway's settings.
	EgressResolve, EgressCAFiles []string

	// Token lets a node join a fleet.
	Token string
	// VolumeSize is in bytes. Zero leaves an existing volume as it is, and sizes a new one by the free space.
	VolumeSize int64
	// FirstID and APIAddress are set only by `service prepare`.
	FirstID    int
	APIAddress string
}

// Settings returns the configuration. Flags override the environment, which overrides the file,
// which overrides the defaults.
func (o Options) Settings() (config.Config, error) {
	conf, err := config.Read(o.ConfigFile)
	if err != nil {
		return conf, err
	}
	if len(o.Join) > 0 {
		conf.Fleet.Join = o.Join
	}
	conf.Fleet.Listen, conf.Node.ID = cmp.Or(o.FleetListen, conf.Fleet.Listen), cmp.Or(o.NodeID, conf.Node.ID)
	if conf.Fleet.Joined() {
		conf.Fleet.NodeListen = cmp.Or(o.Listen, conf.Fleet.NodeListen)
	} else if conf.Scheduler.Listen = cmp.Or(o.Listen, conf.Scheduler.Listen); o.Token != "" {
		return conf, errors.New("--token needs --join, with the address of the fleet")
	}
	conf.Edge.Listen = cmp.Or(o.EdgeListen, conf.Edge.Listen)
	conf.Node.Isolation = cmp.Or(o.Isolation, conf.Node.Isolation)
	conf.Gateway.Resolve = append(conf.Gateway.Resolve, o.EgressResolve...)
	conf.Gateway.CAFiles = append(conf.Gateway.CAFiles, o.EgressCAFiles...)
	// The services have another working directory.
	for _, path := range []*string{&conf.PluginDir, &conf.Node.GuestPath, &conf.Node.BaseImage} {
		if *path == "" {
			continue
		}
		if *path, err = filepath.Abs(*path); err != nil {
			return conf, err
		}
	}
	return conf, conf.Check()
}
