package buildhelper

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/internal/buildtask"
)

// recordPath lists the mount points for unmountAll. It is on the tmpfs that covers the directory.
const recordPath = buildtask.MountDir + "/mounted.json"

// mountAll does not undo its work after an error, because the builder then deletes the session.
func mountAll(mounts []buildtask.Mount) error {
	// Open the sources before they are covered, so that the step finds them only at their targets.
	for i, m := range mounts {
		if m.Source != "" {
			fd, err := unix.Open(m.Source, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
			if err != nil {
				return fmt.Errorf("open the files for %q: %w", m.Target, err)
			}
			mounts[i].Source = "/proc/self/fd/" + strconv.Itoa(fd)
		}
	}
	if err := os.MkdirAll(buildtask.MountDir, 0o755); err != nil {
		return err
	}
	if err := unix.Mount("tmpfs", buildtask.MountDir, "tmpfs", 0, "mode=755"); err != nil {
		return os.NewSyscallError("mount", err)
	}
	points := make([]mountPoint, len(mounts))
	for i, m := range mounts {
		if err := mount(m, &points[i]); err != nil {
			return fmt.Errorf("mount %q: %w", m.Target, err)
		}
	}
	// This comes last, since one mount may have needed a mount point in another.
	for i, m := range mounts {
		if m.ReadOnly {
			if err := unix.Mount("", points[i].Path, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY, ""); err != nil {
				return fmt.Errorf("make %q read-only: %w", m.Target, err)
			}
		}
	}
	record, err := json.Marshal(points)
	if err != nil {
		return err
	}
	return os.WriteFile(recordPath, record, 0o600)
}

func mount(m buildtask.Mount, point *mountPoint) (err error) {
	if m.File != nil {
		if m.Source, err = writeFile(*m.File); err != nil {
			return err
		}
	}
	if m.Source == "" {
		if err := point.prepare(m.Target, true); err != nil {
			return err
		}
		options := "mode=1777"
		if m.Bytes > 0 {
			options += ",size=" + strconv.FormatInt(m.Bytes, 10)
		}
		return unix.Mount("tmpfs", point.Path, "tmpfs", unix.MS_NOSUID, options)
	}
	source, err := os.Stat(m.Source)
	if err != nil {
		return err
	}
	if err := point.prepare(m.Target, source.IsDir()); err != nil {
		return err
	}
	return unix.Mount(m.Source, point.Path, "", unix.MS_BIND, "")
}

func writeFile(f buildtask.File) (name string, _ error) {
	file, err := os.CreateTemp(buildtask.MountDir, "file")
	if err != nil {
		return "", err
	}
	_, err = file.WriteString(f.Content)
	return file.Name(), errors.Join(err, file.Chown(f.UID, f.GID), unix.Chmod(file.Name(), f.Mode), file.Close())
}

func unmountAll() error {
	var points []mountPoint
	record, err := os.ReadFile(recordPath)
	if err == nil {
		err = json.Unmarshal(record, &points)
	}
	if err != nil {
		return fmt.Errorf("the command has changed %s: %w", buildtask.MountDir, err)
	}
	for _, point := range slices.Backward(points) {
		if err := unix.Unmount(point.Path, unix.MNT_DETACH); err != nil {
			return fmt.Errorf("the command has moved or unmounted %q: %w", point.Path, err)
		}
		point.remove()
	}
	return os.NewSyscallError("unmount", unix.Unmount(buildtask.MountDir, unix.MNT_DETACH))
}
