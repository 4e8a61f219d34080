package volume

import (
	"os"
	"path/filepath"
	"strings"

	"github.com/docker/go-units"
	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const makeRoom = "delete sessions or snapshots, or give the node's data disk more space"

// Space returns the volume's size and what is free of it. A sparse loop file
// has no more free than the filesystem under it.
func (v *Volume) Space() (total, free uint64, err error) {
	var stat unix.Statfs_t
	if err := unix.Statfs(v.root, &stat); err != nil {
		return 0, 0, err
	}
	total, free = stat.Blocks*uint64(stat.Bsize), stat.Bavail*uint64(stat.Bsize)
	if v.backing != "" && unix.Statfs(v.backing, &stat) == nil {
		free = min(free, stat.Bavail*uint64(stat.Bsize))
	}
	return total, free, nil
}

// Admit refuses new work on a volume that is nearly full, so that what is left
// goes to the sandboxes that run.
func (v *Volume) Admit() error {
	_, free, err := v.Space()
	if err == nil && free < v.minFree {
		return status.Errorf(codes.ResourceExhausted, "the node's data disk is full (%s free, and it keeps %s in reserve): %s",
			units.BytesSize(float64(free)), units.BytesSize(float64(v.minFree)), makeRoom)
	}
	return err
}

// Explain names a full disk as the cause of err, where it is. From a driver or a
// tool, the cause arrives as text.
func (v *Volume) Explain(err error) error {
	if err != nil && strings.Contains(strings.ToLower(err.Error()), unix.ENOSPC.Error()) {
		return status.Error(codes.ResourceExhausted, "the node's data disk is full: "+makeRoom)
	}
	return err
}

// backingDir returns the directory of the loop file under root, if there is one.
func backingDir(root string) (string, error) {
	root, err := filepath.EvalSymlinks(root)
	if err != nil {
		return "", err
	}
	mounts, err := mountinfo.GetMounts(mountinfo.ParentsFilter(root + "/"))
	if err != nil {
		return "", err
	}
	var nearest mountinfo.Info
	for _, mount := range mounts {
		if mount.FSType == "btrfs" && len(mount.Mountpoint) >= len(nearest.Mountpoint) {
			nearest = *mount
		}
	}
	if !strings.HasPrefix(nearest.Source, "/dev/loop") {
		return "", nil
	}
	file, err := os.ReadFile(filepath.Join("/sys/block", filepath.Base(nearest.Source), "loop", "backing_file"))
	return filepath.Dir(strings.TrimSuffix(string(file), "\n")), err
}
