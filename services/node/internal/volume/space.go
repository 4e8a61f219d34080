package volume

import (
	"cmp"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/docker/go-units"
	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const (
	makeRoom = "delete sessions or snapshots, or give the node's data disk more space"
	// nothingLeft is the free space at which any write may fail.
	nothingLeft = 16 * units.MiB
)

// Space is how full a volume is, in bytes.
type Space struct {
	Size, Used uint64
	// Free is no more than the filesystem under a sparse loop file has.
	Free    uint64
	reserve uint64
}

// Below reports whether less is free than the reserve and a share of all that the
// volume can hold.
func (s Space) Below(share float64) bool {
	return s.Free < s.reserve+uint64(share*float64(s.Used+s.Free))
}

// Space says how full the volume is.
func (v *Volume) Space() (Space, error) {
	var stat unix.Statfs_t
	if err := unix.Statfs(v.root, &stat); err != nil {
		return Space{}, err
	}
	block := uint64(stat.Bsize)
	space := Space{Size: stat.Blocks * block, Used: (stat.Blocks - stat.Bfree) * block, Free: stat.Bavail * block, reserve: v.minFree}
	if v.backing != "" && unix.Statfs(v.backing, &stat) == nil {
		space.Free = min(space.Free, stat.Bavail*uint64(stat.Bsize))
	}
	space.Free -= min(space.Free, v.pending())
	return space, nil
}

// Reclaim has btrfs free the space of deleted snapshots now, and not within the minute.
func (v *Volume) Reclaim() error {
	const ioctlSync = 0x9408 // BTRFS_IOC_SYNC, which unlike syncfs wakes the cleaner.
	root, err := os.Open(v.root)
	if err != nil {
		return err
	}
	defer root.Close()
	return os.NewSyscallError("sync the volume", unix.IoctlSetInt(int(root.Fd()), ioctlSync, 0))
}

// Admit refuses new work on a volume that is nearly full, so that what is left
// goes to the sandboxes that run.
func (v *Volume) Admit() error {
	space, err := v.Space()
	if err == nil && space.Below(0) {
		return status.Errorf(codes.ResourceExhausted, "the node's data disk is full (%s free, and it keeps %s in reserve): %s",
			units.BytesSize(float64(space.Free)), units.BytesSize(float64(v.minFree)), makeRoom)
	}
	return err
}

// Explain names a full disk as the cause of err, where it is. From a driver or a
// tool, the cause arrives as text, if at all.
func (v *Volume) Explain(err error) error {
	if err == nil {
		return nil
	}
	space, spaceErr := v.Space()
	unexplained := status.Code(err) == codes.Unknown && spaceErr == nil && space.Free < nothingLeft
	if unexplained || strings.Contains(strings.ToLower(err.Error()), unix.ENOSPC.Error()) {
		return status.Error(codes.ResourceExhausted, "the node's data disk is full: "+makeRoom)
	}
	return err
}

// pending is the space that btrfs has promised to writes that are still in memory.
// statfs counts it as free, and it can be gigabytes.
func (v *Volume) pending() (total uint64) {
	for _, name := range []string{"bytes_may_use", "bytes_reserved"} {
		text, _ := os.ReadFile(filepath.Join(v.allocation, name))
		count, _ := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64)
		total += count
	}
	return total
}

// inspectDevice finds what the kernel tells of the device under the volume.
func (v *Volume) inspectDevice() error {
	root, err := filepath.EvalSymlinks(v.root)
	if err != nil {
		return err
	}
	mounts, err := mountinfo.GetMounts(mountinfo.ParentsFilter(root + "/"))
	if err != nil {
		return err
	}
	var nearest mountinfo.Info
	for _, mount := range mounts {
		if mount.FSType == "btrfs" && len(mount.Mountpoint) >= len(nearest.Mountpoint) {
			nearest = *mount
		}
	}
	resolved, _ := filepath.EvalSymlinks(nearest.Source)
	device := filepath.Base(cmp.Or(resolved, nearest.Source))
	if found, _ := filepath.Glob(filepath.Join("/sys/fs/btrfs/*/devices", device)); len(found) > 0 {
		v.allocation = filepath.Join(found[0], "..", "..", "allocation", "data")
	}
	if file, err := os.ReadFile(filepath.Join("/sys/block", device, "loop", "backing_file")); err == nil {
		v.backing = filepath.Dir(strings.TrimSuffix(string(file), "\n"))
	}
	return nil
}
