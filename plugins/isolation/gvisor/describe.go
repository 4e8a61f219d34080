package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"syscall"

	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
)

func (d *driver) Describe(ctx context.Context, _ *isolationv1.DescribeRequest) (*isolationv1.DescribeResponse, error) {
	described := &isolationv1.DescribeResponse{
		Health:       isolationv1.Health_HEALTH_UNSUPPORTED,
		Capabilities: &isolationv1.Capabilities{NetworkDevice: isolationv1.NetworkDevice_NETWORK_DEVICE_VETH, MountsDisk: true},
		// A guest keeps the limit on open files that it booted with.
		BootDigest: fmt.Sprintf("files-%d", d.hostFiles),
	}
	installed, err := d.runsc.find("")
	if err == nil {
		described.Compatibility, described.Capabilities.Prepares = installed.compatibility, installed.canReplaceRoot()
		err = checkHost()
	}
	if err == nil {
		described.Health = isolationv1.Health_HEALTH_BROKEN
		err = probe(ctx, installed)
	}
	if err == nil {
		described.Runtime, err = installed.describe()
	}
	if err != nil {
		described.Reason = err.Error()
	} else {
		described.Health = isolationv1.Health_HEALTH_HEALTHY
		described.Reason = fmt.Sprintf("%s ran a trial sandbox on its %s platform", installed.path, installed.platform)
	}
	return described, nil
}

func checkHost() error {
	if os.Geteuid() != 0 {
		return errors.New("sandboxes need root: run the node with sudo")
	}
	if _, err := os.Stat(loopControl); err != nil {
		return fmt.Errorf("there are no loop devices (%w): run `modprobe loop`, or give this container the host's /dev", err)
	}
	return nil
}

// probe runs `true` in a sandbox, until that has worked once.
func probe(ctx context.Context, installed *installation) error {
	if installed.probed.Load() {
		return nil
	}
	dir, err := os.MkdirTemp("", "coppice-probe")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	cmd := exec.CommandContext(ctx, installed.path, "--root="+dir, "--platform="+installed.platform,
		"--ignore-cgroups", "--network=none", "--gofer-network-namespace=new", "do", "--cwd=/", "true")
	cmd.Env = []string{"PATH=/usr/bin:/bin", "TMPDIR=" + dir}
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("a trial sandbox failed, so check the setting `platform` and the node's privileges: %w: %s", err, excerpt(output))
	}
	installed.probed.Store(true)
	return nil
}
