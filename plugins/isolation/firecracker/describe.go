package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"

	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
)

// oldestMinor is the first release whose diff snapshots are correct for every memory size.
const oldestMinor = 15

// hangAfterPause are the releases whose vsock device delivers nothing to a guest that was paused and resumed.
var hangAfterPause = []string{"v1.16.0", "v1.16.1"}

func (d *driver) Describe(ctx context.Context, _ *isolationv1.DescribeRequest) (*isolationv1.DescribeResponse, error) {
	described := &isolationv1.DescribeResponse{
		Capabilities: &isolationv1.Capabilities{NetworkDevice: isolationv1.NetworkDevice_NETWORK_DEVICE_TAP, GuestKernel: true},
	}
	var err error
	if described.Health, err = d.checkHealth(ctx, described); err != nil {
		described.Reason = err.Error()
	}
	return described, nil
}

func (d *driver) checkHealth(ctx context.Context, described *isolationv1.DescribeResponse) (isolationv1.Health, error) {
	const unsupported, broken = isolationv1.Health_HEALTH_UNSUPPORTED, isolationv1.Health_HEALTH_BROKEN
	installed, err := d.findInstallation("")
	if err != nil {
		return unsupported, err
	}
	described.Compatibility = installed.compatibility
	version, err := installed.version(ctx)
	if err != nil {
		return broken, err
	}
	// The runtime excludes the guest's kernel, which a checkpoint holds in its memory.
	described.Runtime = &isolationv1.Runtime{Files: map[string]string{firecrackerName: installed.firecracker, jailerName: installed.jailer}, Version: version}
	k, err := d.findKernel()
	if err != nil {
		return broken, err
	}
	if err := checkHost(); err != nil {
		return unsupported, err
	}
	if described.BootDigest, err = k.digest(); err != nil {
		return broken, err
	}
	if err := d.probeOnce(ctx, installed, k, described.GetBootDigest()); err != nil {
		return broken, fmt.Errorf("a probe VM did not boot, as happens where /dev/kvm cannot run a stock kernel: %w", err)
	}
	described.Reason = fmt.Sprintf("Firecracker %s booted a probe VM on this host's KVM", version)
	return isolationv1.Health_HEALTH_HEALTHY, nil
}

func checkHost() error {
	if os.Geteuid() != 0 {
		return errors.New("sandboxes need root: run the node with sudo")
	}
	if _, err := os.Stat("/dev/kvm"); err != nil {
		return errors.New("this host has no /dev/kvm: turn on virtualization, or use a machine that offers it")
	}
	return nil
}

func (i *installation) version(ctx context.Context) (string, error) {
	printed, err := exec.CommandContext(ctx, i.firecracker, "--version").Output()
	var major, minor, patch int
	if err == nil {
		_, err = fmt.Sscanf(string(printed), "Firecracker v%d.%d.%d", &major, &minor, &patch)
	}
	if err != nil {
		return "", fmt.Errorf("%s does not report its version (%w): check the setting `firecracker`", i.firecracker, err)
	}
	version := fmt.Sprintf("v%d.%d.%d", major, minor, patch)
	if major != 1 || minor < oldestMinor {
		return "", fmt.Errorf("%s is %s, and the driver needs v1.%d or a later v1: run `make firecracker`", i.firecracker, version, oldestMinor)
	}
	if slices.Contains(hangAfterPause, version) {
		return "", fmt.Errorf("%s is %s, which loses its guests' connections after a pause: run `make firecracker`", i.firecracker, version)
	}
	return version, nil
}
