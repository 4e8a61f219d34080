package viewer

import (
	"context"

	"github.com/docker/go-units"

	"github.com/coppice/coppice/internal/compat"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/node/internal/images"
	"github.com/coppice/coppice/services/node/internal/sandbox"
	"github.com/coppice/coppice/services/node/internal/volume"
)

const memoryBytes = 256 * units.MiB

// BootOn boots viewers on a host. They are never bound: so the gateway never hears
// of them, the guest daemon leaves their files as they are, and they have no record,
// without which the node reaps them when it next starts.
func BootOn(host *sandbox.Host, source *images.Images) Boot {
	return func(ctx context.Context, snapshot *nodev1.SnapshotRef, templateDigest string) (booted Sandbox, err error) {
		// One that is on the node takes next to no space, and may be what helps to free some.
		if !host.Volume.Snapshot(snapshot.GetSessionId(), snapshot.GetSnapshotId()).Exists() {
			if err := host.Volume.Admit(); err != nil {
				return nil, err
			}
		}
		err = source.UseSnapshot(ctx, snapshot, templateDigest, func(image volume.Image, info *nodev1.SnapshotInfo) error {
			if err := compat.Check(info, host.Driver.Host, true); err != nil {
				return err
			}
			booted, err = host.Launch(ctx, sandbox.Spec{
				Size:           &coppicev1.Size{Cpus: 1, MemoryBytes: memoryBytes, DiskBytes: info.GetSize().GetDiskBytes()},
				TemplateDigest: templateDigest,
				From:           image,
				GuestKernel:    info.GetGuestKernel(),
			})
			return err
		})
		return booted, err
	}
}
