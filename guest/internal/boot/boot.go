// Package boot switches a virtual machine from its initrd to its disk. Under gVisor, the runtime
// does all this before the daemon starts.
package boot

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/guest/internal/writeback"
)

const (
	modulesDir = "/modules"
	// The modules that only Docker needs wait in memory until it starts.
	dockerModulesDir, keptModulesDir = "/docker-modules", "/dev/.coppice/modules"
	newRoot                          = "/disk"
	// maxOpenFiles replaces the kernel's 4,096, which an init system would raise.
	maxOpenFiles = 1 << 20
)

// Machine holds the settings that the driver passes on the kernel's command line.
type Machine struct {
	// Disk is the block device that holds the root.
	Disk    string
	Address netip.Prefix
	Gateway netip.Addr
}

// Up loads the kernel's modules, makes the disk the root, and configures the network.
func (m Machine) Up() error {
	if err := loadModules(modulesDir); err != nil {
		return err
	}
	if err := mount("devtmpfs", "/dev", "devtmpfs", 0, ""); err != nil {
		return err
	}
	// /dev has the same files after the switch.
	if err := errors.Join(os.CopyFS(keptModulesDir, os.DirFS(dockerModulesDir)), os.RemoveAll(dockerModulesDir)); err != nil {
		return err
	}
	if err := switchRoot(m.Disk); err != nil {
		return err
	}
	if err := errors.Join(mountSystem(), writeback.Enable()); err != nil {
		return err
	}
	if err := configureNetwork(m.Address, m.Gateway); err != nil {
		return fmt.Errorf("cannot set up the network: %w", err)
	}
	// The default system-wide limit is below maxOpenFiles, so one process could use all of it.
	if err := os.WriteFile("/proc/sys/fs/file-max", []byte(strconv.Itoa(math.MaxInt64)), 0); err != nil {
		return err
	}
	return os.NewSyscallError("setrlimit", syscall.Setrlimit(unix.RLIMIT_NOFILE, &syscall.Rlimit{Cur: maxOpenFiles, Max: maxOpenFiles}))
}

// LoadDockerModules loads the modules for overlays, bridges and NAT, unless that has been done.
func LoadDockerModules() error { return loadModules(keptModulesDir) }

// loadModules loads a directory's modules in the order of their names, and then
// frees the memory that their files take.
func loadModules(dir string) error {
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for _, entry := range entries {
		if err := loadModule(filepath.Join(dir, entry.Name())); err != nil && !errors.Is(err, unix.EEXIST) {
			return fmt.Errorf("cannot load the module %s: %w", entry.Name(), err)
		}
	}
	return os.RemoveAll(dir)
}

func loadModule(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	flags := 0
	if filepath.Ext(path) != ".ko" {
		flags = unix.MODULE_INIT_COMPRESSED_FILE
	}
	return unix.FinitModule(int(file.Fd()), "", flags)
}

// switchRoot mounts the disk over the initrd, which cannot be unmounted.
func switchRoot(disk string) error {
	// Zeroing inode tables in the background would fill the image's holes.
	if err := mount(disk, newRoot, "ext4", unix.MS_NOATIME, "noinit_itable"); err != nil {
		return err
	}
	if err := unix.Chdir(newRoot); err != nil {
		return os.NewSyscallError("chdir", err)
	}
	if err := unix.Mount(".", "/", "", unix.MS_MOVE, ""); err != nil {
		return os.NewSyscallError("move the root", err)
	}
	return os.NewSyscallError("chroot", unix.Chroot("."))
}

func mountSystem() error {
	const restricted = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
	return errors.Join(
		mount("proc", "/proc", "proc", restricted, ""),
		mount("sysfs", "/sys", "sysfs", restricted, ""),
		mount("devtmpfs", "/dev", "devtmpfs", unix.MS_NOSUID, "mode=755"),
		mount("devpts", "/dev/pts", "devpts", unix.MS_NOSUID|unix.MS_NOEXEC, "gid=5,mode=620,ptmxmode=666"),
		mount("tmpfs", "/dev/shm", "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, "mode=1777"),
		os.Symlink("/proc/self/fd", "/dev/fd"),
		os.Symlink("/proc/self/fd/0", "/dev/stdin"),
		os.Symlink("/proc/self/fd/1", "/dev/stdout"),
		os.Symlink("/proc/self/fd/2", "/dev/stderr"),
	)
}

// mount first replaces the mount point if the image has anything but a directory there.
func mount(source, target, kind string, flags uintptr, options string) error {
	if info, err := os.Lstat(target); err != nil || !info.IsDir() {
		if err := os.Remove(target); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		if err := os.Mkdir(target, 0o755); err != nil {
			return err
		}
	}
	if err := unix.Mount(source, target, kind, flags, options); err != nil {
		return fmt.Errorf("cannot mount %s as %s: %w", source, kind, err)
	}
	return nil
}
