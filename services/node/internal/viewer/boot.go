package viewer

import (
	"context"

	"github.com/docker/go-units"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/compat"
	"github.com/coppice/coppice/internal/ids"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/node/internal/images"
	"github.com/coppice/coppice/services/node/internal/sandbox"
	"github.com/coppice/coppice/services/node/internal/volume"
)

const memoryBytes = 256 * units.MiB

// BootOn returns a Boot function for a host. Viewers are never bound to a session. As a result
// they have no egress, the guest daemon does not modify their files, and they have no record,
// so the node service removes them when it restarts.
func BootOn(host *sandbox.Host, imageStore *images.Images, find func(*nodev1.SandboxRef) (*sandbox.Sandbox, error)) Boot {
	return func(ctx context.Context, snapshot *nodev1.SnapshotRef, req *nodev1.HoldViewersRequest) (booted Sandbox, err error) {
		launch := func(image volume.Image, info *nodev1.SnapshotInfo) error {
			if err := compat.Check(info, host.Driver.Host, true); err != nil {
				return err
			}
			booted, err = host.Launch(ctx, sandbox.Spec{
				Size:           &coppicev1.Size{Cpus: 1, MemoryBytes: memoryBytes, DiskBytes: info.GetSize().GetDiskBytes()},
				TemplateDigest: req.GetTemplateDigest(),
				From:           image,
				GuestKernel:    info.GetGuestKernel(),
			})
			return err
		}
		if ids.DiskCopy.Is(snapshot.GetSnapshotId()) {
			if req.GetCopyOf() == nil || snapshot != req.GetSnapshots()[len(req.GetSnapshots())-1] {
				return nil, status.Error(codes.Aborted, "the session's files have changed, and the copy that was being read is gone: read them again")
			}
			live, err := find(req.GetCopyOf())
			if err == nil {
				err = withCopy(ctx, host.Volume, live, launch)
			}
			return booted, err
		}
		// Viewing a local snapshot takes almost no space, and may help the user to free some.
		if !host.Volume.Snapshot(snapshot.GetSessionId(), snapshot.GetSnapshotId()).Exists() {
			if err := host.Volume.CheckFreeSpace(); err != nil {
				return nil, err
			}
		}
		err = imageStore.UseSnapshot(ctx, snapshot, req.GetTemplateDigest(), launch)
		return booted, err
	}
}

// withCopy calls use with a temporary copy of a sandbox's disk.
func withCopy(ctx context.Context, vol *volume.Volume, live *sandbox.Sandbox, use func(volume.Image, *nodev1.SnapshotInfo) error) error {
	return vol.WithStagingDir(func(copied volume.Image) error {
		info, err := live.CopyDisk(ctx, copied)
		if err != nil {
			return err
		}
		return use(copied, info)
	})
}
