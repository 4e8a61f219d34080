package vmm

import (
	"context"

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/operations"
)

// MaxCPUs is Firecracker's limit.
const MaxCPUs = 32

// Snapshots contain these ids, so they can never change.
const (
	diskID      = "root"
	interfaceID = "eth0"
	guestCID    = 3
)

// Machine is a virtual machine without devices.
type Machine struct {
	CPUs        uint32
	MemoryBytes uint64
	Kernel      string
	Initrd      string
	BootArgs    string
}

// Devices are the devices of a sandbox's VM.
type Devices struct {
	Disk string
	Tap  string
	MAC  string
	// Vsock, with "_" and a port appended, is the socket that a guest's connections reach.
	Vsock string
}

// Configure describes the machine that Run boots.
func (c *Client) Configure(ctx context.Context, m Machine) error {
	_, err := c.api.PutMachineConfiguration(operations.NewPutMachineConfigurationParamsWithContext(ctx).WithBody(&models.MachineConfiguration{
		VcpuCount: new(int64(m.CPUs)), MemSizeMib: new(int64(m.MemoryBytes >> 20)), TrackDirtyPages: true,
	}))
	if err != nil {
		return err
	}
	_, err = c.api.PutGuestBootSource(operations.NewPutGuestBootSourceParamsWithContext(ctx).WithBody(&models.BootSource{
		KernelImagePath: &m.Kernel, InitrdPath: m.Initrd, BootArgs: m.BootArgs,
	}))
	return err
}

// Attach gives the machine its devices, and a balloon that returns free pages to
// the host.
func (c *Client) Attach(ctx context.Context, d Devices) error {
	_, err := c.api.PutGuestDriveByID(operations.NewPutGuestDriveByIDParamsWithContext(ctx).WithDriveID(diskID).WithBody(&models.Drive{
		// The initrd mounts the root. The default cache type would ignore the guest's fsync.
		DriveID: new(diskID), PathOnHost: &d.Disk, IsRootDevice: new(false), IsReadOnly: new(false),
		CacheType: new(models.DriveCacheTypeWriteback),
	}))
	if err != nil {
		return err
	}
	_, err = c.api.PutGuestNetworkInterfaceByID(operations.NewPutGuestNetworkInterfaceByIDParamsWithContext(ctx).WithIfaceID(interfaceID).
		WithBody(&models.NetworkInterface{IfaceID: new(interfaceID), HostDevName: &d.Tap, GuestMac: d.MAC}))
	if err != nil {
		return err
	}
	_, err = c.api.PutGuestVsock(operations.NewPutGuestVsockParamsWithContext(ctx).
		WithBody(&models.Vsock{GuestCid: new(int64(guestCID)), UdsPath: &d.Vsock}))
	if err != nil {
		return err
	}
	return c.put(ctx, "/balloon", map[string]any{"amount_mib": 0, "deflate_on_oom": false, "free_page_reporting": true})
}

// Snapshot names a snapshot's two files.
type Snapshot struct{ State, Memory string }

// Load restores a snapshot instead of Configure and Attach, and leaves the machine paused. The
// memory file is mapped privately, so it must not change afterwards.
func (c *Client) Load(ctx context.Context, from Snapshot, tap string) error {
	return c.put(ctx, "/snapshot/load", map[string]any{
		"snapshot_path":     from.State,
		"mem_backend":       map[string]string{"backend_type": "File", "backend_path": from.Memory},
		"track_dirty_pages": true,
		"network_overrides": []map[string]string{{"iface_id": interfaceID, "host_dev_name": tap}},
	})
}

// RescanDisk tells the guest of a loaded machine how large its disk is now.
func (c *Client) RescanDisk(ctx context.Context, path string) error {
	_, err := c.api.PatchGuestDriveByID(operations.NewPatchGuestDriveByIDParamsWithContext(ctx).WithDriveID(diskID).
		WithBody(&models.PartialDrive{DriveID: new(diskID), PathOnHost: path}))
	return err
}

// Save snapshots a paused machine. With onlyDirty it writes just the pages that
// have changed since the boot, Load or Save, over what the memory file holds.
func (c *Client) Save(ctx context.Context, to Snapshot, onlyDirty bool) error {
	kind := models.SnapshotCreateParamsSnapshotTypeFull
	if onlyDirty {
		kind = models.SnapshotCreateParamsSnapshotTypeDiff
	}
	_, err := c.api.CreateSnapshot(operations.NewCreateSnapshotParamsWithContext(ctx).
		WithBody(&models.SnapshotCreateParams{SnapshotPath: &to.State, MemFilePath: &to.Memory, SnapshotType: kind}))
	return err
}
