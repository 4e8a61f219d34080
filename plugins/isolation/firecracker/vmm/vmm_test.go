package vmm_test

import (
	"context"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/plugins/isolation/firecracker/vmm"
	"github.com/coppice/coppice/plugins/isolation/firecracker/vmm/vmmtest"
)

var (
	machine  = vmm.Machine{CPUs: 2, MemoryBytes: 512 << 20, Kernel: "/kernel", Initrd: "/initrd", BootArgs: "b a -- z y"}
	devices  = vmm.Devices{Disk: "/disk", Tap: "tap0", MAC: "02:00:00:00:00:02", Vsock: "/vsock"}
	snapshot = vmm.Snapshot{State: "/state", Memory: "/memory"}
)

func requireState(t *testing.T, server *vmmtest.Server, want vmm.State) {
	t.Helper()
	state, err := server.State(t.Context())
	require.NoError(t, err)
	require.Equal(t, want, state)
}

func TestBootPauseAndSave(t *testing.T) {
	ctx, server := t.Context(), vmmtest.New(t)
	require.NoError(t, server.Configure(ctx, machine))
	require.NoError(t, server.Attach(ctx, devices))
	assert.Equal(t, map[string]any{"vcpu_count": 2.0, "mem_size_mib": 512.0, "track_dirty_pages": true}, server.Body("PUT /machine-config"))
	assert.Equal(t, machine.BootArgs, server.Body("PUT /boot-source")["boot_args"])
	assert.Equal(t, "Writeback", server.Body("PUT /drives/")["cache_type"])
	assert.Equal(t, true, server.Body("PUT /balloon")["free_page_reporting"])

	for kind, onlyDirty := range map[string]bool{"Diff": true, "Full": false} {
		require.NoError(t, server.Run(ctx))
		require.NoError(t, server.Run(ctx))
		requireState(t, server, vmm.Running)
		require.NoError(t, server.Pause(ctx))
		require.NoError(t, server.Pause(ctx))
		require.NoError(t, server.Save(ctx, snapshot, onlyDirty))
		assert.Equal(t, kind, server.Body("PUT /snapshot/create")["snapshot_type"])
	}
}

func TestLoadKeepsTrackingDirtyPages(t *testing.T) {
	ctx, server := t.Context(), vmmtest.New(t)
	require.NoError(t, server.Load(ctx, snapshot, "tap7"))
	requireState(t, server, vmm.Paused)
	assert.Equal(t, true, server.Body("PUT /snapshot/load")["track_dirty_pages"])
	assert.Equal(t, []any{map[string]any{"iface_id": "eth0", "host_dev_name": "tap7"}}, server.Body("PUT /snapshot/load")["network_overrides"])
	require.NoError(t, server.Run(ctx))
	requireState(t, server, vmm.Running)
}

func TestRefusalsKeepTheirReason(t *testing.T) {
	ctx, server := t.Context(), vmmtest.New(t)
	assert.ErrorContains(t, server.Run(ctx), "no kernel")
	assert.ErrorContains(t, server.Configure(ctx, vmm.Machine{CPUs: vmm.MaxCPUs + 1, MemoryBytes: 1 << 30}), "vcpu_count")
	require.NoError(t, server.Configure(ctx, machine))
	assert.ErrorContains(t, server.Load(ctx, snapshot, "tap0"), "cannot load")
	require.NoError(t, server.Run(ctx))
	assert.ErrorContains(t, server.Attach(ctx, devices), "not allowed")
	assert.ErrorContains(t, server.Save(ctx, snapshot, true), "not paused")
}

func TestRepliesAreChecked(t *testing.T) {
	for name, reply := range map[string]string{
		"no state": "{}",
		"too long": `{"state": "Running", "id": "` + strings.Repeat("x", 1<<20) + `"}`,
	} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", "application/json")
			_, _ = w.Write([]byte(reply))
		}))
		_, err := vmm.New(func(context.Context) (net.Conn, error) { return net.Dial("tcp", server.Listener.Addr().String()) }).State(t.Context())
		assert.Error(t, err, name)
		server.Close()
	}
}
