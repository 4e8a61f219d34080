// Package prereq checks the kernel features, programs and disk space that a stack needs. Each
// check describes what it found, or fails with an error that says how to fix it.
package prereq

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/docker/go-units"
	"golang.org/x/sys/unix"
)

const cgroupRoot = "/sys/fs/cgroup"

// Btrfs checks that the kernel has btrfs, or can load it.
func Btrfs() (string, error) {
	known, _ := os.ReadFile("/proc/filesystems")
	if slices.Contains(strings.Fields(string(known)), "btrfs") {
		return "in the kernel", nil
	}
	if exec.Command("modprobe", "--dry-run", "btrfs").Run() == nil {
		return "a module that loads on first use", nil
	}
	return "", errors.New("this kernel has no btrfs: install its extra modules, or run `modprobe btrfs` on a container's host")
}

// PageSize checks that memory has the pages that gVisor is built for, and that snapshots are divided into.
func PageSize() (string, error) {
	if size := os.Getpagesize(); size != 4*units.KiB {
		return "", fmt.Errorf("this kernel has pages of %d KiB: boot one with pages of 4 KiB, as Debian's and Ubuntu's default kernels have", size/units.KiB)
	}
	return "4 KiB", nil
}

// Loop checks that loop devices can be made.
func Loop() (string, error) {
	if _, err := os.Stat("/dev/loop-control"); err != nil {
		return "", fmt.Errorf("no loop devices (%w): run `modprobe loop`, or give the container the host's /dev", err)
	}
	return "/dev/loop-control is there", nil
}

// Cgroups checks that processors, memory and processes can be limited.
func Cgroups() (string, error) {
	unified, err := os.ReadFile(filepath.Join(cgroupRoot, "cgroup.controllers"))
	version, has := "version 2", func(name string) bool { return slices.Contains(strings.Fields(string(unified)), name) }
	if err != nil {
		version, has = "version 1", func(name string) bool {
			return unix.Access(filepath.Join(cgroupRoot, name, "cgroup.procs"), unix.F_OK) == nil
		}
	}
	if missing := slices.DeleteFunc([]string{"cpu", "memory", "pids"}, has); len(missing) > 0 {
		return "", fmt.Errorf("%s lacks the controllers %s: enable them on the kernel's command line, or delegate them to the container",
			cgroupRoot, strings.Join(missing, ", "))
	}
	return version + ", with cpu, memory and pids", nil
}

// Space checks that need bytes are free on the filesystem of dir, which need not exist yet.
func Space(dir string, need int64) (string, error) {
	var stat unix.Statfs_t
	err := unix.Statfs(dir, &stat)
	if errors.Is(err, fs.ErrNotExist) {
		return Space(filepath.Dir(dir), need)
	}
	if err != nil {
		return "", fmt.Errorf("%s: %w", dir, err)
	}
	free := int64(stat.Bavail) * stat.Bsize
	found := fmt.Sprintf("%s free in %s", units.BytesSize(float64(free)), dir)
	if free < need {
		return "", fmt.Errorf("only %s, and a new stack needs %s: make room, or pick another --data-dir", found, units.BytesSize(float64(need)))
	}
	return found, nil
}
