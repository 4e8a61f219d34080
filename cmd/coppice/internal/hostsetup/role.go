package hostsetup

import (
	"errors"
	"fmt"
	"strings"

	"github.com/coppice/coppice/cmd/coppice/internal/stack"
	"github.com/coppice/coppice/internal/config"
)

// checkRole refuses settings that would cut the stack's data off from its records.
func checkRole(s *stack.Stack, conf config.Config) (string, error) {
	control, storage := conf.Fleet.Listen != "", conf.Snapshotter.Storage
	switch {
	case s.Running():
		conf, _ = s.Config()
		return DescribeRole(conf), nil
	case hasJoined(s) && !conf.Fleet.Joined():
		return "", fmt.Errorf("%s is a node of a fleet: pass --join, or pick another --data-dir", s.DataDir)
	case stack.Exists(s.DataPath("state", stack.Credentials.Name)) && conf.Fleet.Joined():
		return "", fmt.Errorf("%s has a control plane of its own, so it cannot join a fleet: pick another --data-dir", s.DataDir)
	case control && s.MayHaveSandboxes():
		return "", errors.New("the last run's sandboxes live on, and a control host runs none: run `coppice down` first")
	case (control || conf.Fleet.Joined()) && storage.Name == "local" && storage.Settings["dir"] == nil:
		return "", errors.New("the hosts of a fleet need storage that they share: pass --config with a file that sets snapshotter.storage to s3")
	}
	return DescribeRole(conf), checkNoSettingOmitted(s, conf)
}

// checkNoSettingOmitted refuses an `up` that omits where the previous one stored its records or
// snapshots. It would find none, and destroy the sandboxes that they describe.
func checkNoSettingOmitted(s *stack.Stack, conf config.Config) error {
	last, _ := s.Config() // If there was no earlier run, this gives the defaults.
	unset := func(storage config.Plugin) bool { return storage.Name == "local" && len(storage.Settings) == 0 }
	for setting, omitted := range map[string]bool{
		"--fleet":             last.Fleet.Listen != "" && conf.Fleet.Listen == "",
		"redis.url":           !last.Fleet.Joined() && !s.Runs(last, stack.Redis) && s.Runs(conf, stack.Redis),
		"snapshotter.storage": !unset(last.Snapshotter.Storage) && unset(conf.Snapshotter.Storage) && conf.Snapshotter.PreviousStorage.Name == "",
	} {
		if omitted {
			return fmt.Errorf("the last `up` had %s, and this one has not: pass the same flags and --config, or if that is meant, remove %s", setting, s.DataPath("run", "config.yaml"))
		}
	}
	return nil
}

// DescribeRole says whether the settings are those of one machine, a control host or a node.
func DescribeRole(conf config.Config) string {
	switch {
	case conf.Fleet.Joined():
		return "a node of the fleet at " + strings.Join(conf.Fleet.Join, ", ")
	case conf.Fleet.Listen != "":
		return "a control host, for nodes at " + conf.Fleet.Listen
	default:
		return "one machine"
	}
}
