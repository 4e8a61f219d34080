package compat

import (
	"testing"

	"github.com/stretchr/testify/require"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
)

func TestMemoryFitsOnlyItsOwnKey(t *testing.T) {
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
