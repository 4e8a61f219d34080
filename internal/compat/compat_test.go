package compat

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
)

func TestMemoryRestoresOnlyWithTheSameKey(t *testing.T) {
	snapshot := &nodev1.SnapshotInfo{Compatibility: map[string]string{"driver": "gvisor", "build": "a"}}
	require.NoError(t, Check(snapshot, Host{Key: map[string]string{"driver": "gvisor", "build": "a"}}, false))

	other := Host{Key: map[string]string{"driver": "gvisor", "build": "b"}}
	err := Check(snapshot, other, false)
	require.ErrorContains(t, err, `(build was "a" and is "b")`)
	require.ErrorContains(t, err, "--disk-only")
	require.NoError(t, Check(snapshot, other, true))
}

func TestDiskOfAGuestKernelIsNeverMounted(t *testing.T) {
	snapshot := &nodev1.SnapshotInfo{GuestKernel: true}
	require.ErrorContains(t, Check(snapshot, Host{MountsDisk: true}, true), "must not mount it")
	require.NoError(t, Check(snapshot, Host{}, true))
}

func TestSnapshotWithItsOwnRuntimeNeedsSameHostAndTrust(t *testing.T) {
	digest := strings.Repeat("a", 64)
	snapshot := &nodev1.SnapshotInfo{RuntimeDigest: digest, Processor: "p", Compatibility: map[string]string{"driver": "gvisor", "build": "a", "cpu": "x"}}
	on := func(driver, build, cpu, processor string, trusted ...string) error {
		key := map[string]string{"driver": driver, "build": build, "cpu": cpu}
		return Check(snapshot, Host{Key: key, Runtimes: &nodev1.Runtimes{Trusted: trusted, Processor: processor}}, false)
	}
	require.NoError(t, on("gvisor", "b", "x", "", digest))
	require.ErrorContains(t, on("gvisor", "b", "x", "p"), "node.runtimes.trusted")
	require.ErrorContains(t, on("firecracker", "b", "x", "p", digest), "driver was")
	require.ErrorContains(t, on("gvisor", "b", "y", "q", digest), "cpu was")
	require.NoError(t, on("gvisor", "b", "y", "p", digest), "another build may count features differently")
	require.ErrorContains(t, on("gvisor", "a", "y", "p", digest), "cpu was", "the same build does not")
	require.ErrorContains(t, Check(snapshot, Host{Key: map[string]string{"driver": "gvisor", "build": "b", "cpu": "x"}}, false), "build was")
}
