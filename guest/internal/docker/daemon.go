package docker

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/guest/internal/boot"
	"github.com/coppice/coppice/guest/internal/cgroup"
	"github.com/coppice/coppice/guest/internal/machine"
)

const (
	stateDir = "/run/docker"
	// programsDir comes first on the PATH of Docker's daemon.
	programsDir = stateDir + "/coppice"
	ownProgram  = "/proc/1/exe"
)

// startDaemon replaces this process with dockerd. extra are more flags for it.
func startDaemon(extra []string) error {
	if os.Geteuid() != 0 {
		return errors.New("this needs root: use sudo")
	}
	dockerd, err := exec.LookPath("dockerd")
	if err != nil {
		return fmt.Errorf("install Docker first, or use the template docker: %w", err)
	}
	if err := errors.Join(mountState(stateDir), mountState("/run/containerd"), os.MkdirAll(programsDir, 0o755)); err != nil {
		return err
	}
	args := []string{"dockerd", "--exec-root=" + stateDir, "--pidfile=" + stateDir + "/docker.pid", "--cgroup-parent=" + cgroup.Containers}
	err = standIn(runtimeName)
	if machine.IsGVisor() {
		// Containers share the sandbox's network stack, so nothing is forwarded or translated.
		args = append(args, "--iptables=false", "--ip6tables=false", "--ip-masq=false")
		err = errors.Join(err, standIn(proxyName), claimUserNamespace())
	} else {
		err = errors.Join(err, boot.LoadDockerModules())
	}
	if err := errors.Join(err, os.Setenv("PATH", programsDir+":"+os.Getenv("PATH"))); err != nil {
		return err
	}
	return os.NewSyscallError("exec dockerd", unix.Exec(dockerd, slices.Concat(args, extra), os.Environ()))
}

// mountState keeps a directory in memory. On the disk its process ids would outlive a boot, and gVisor
// could not save its deleted named pipes.
func mountState(dir string) error {
	var filesystem unix.Statfs_t
	if err := errors.Join(os.MkdirAll(dir, 0o711), unix.Statfs(dir, &filesystem)); err != nil || filesystem.Type == unix.TMPFS_MAGIC {
		return err
	}
	return os.NewSyscallError("mount "+dir, unix.Mount("tmpfs", dir, "tmpfs", 0, "mode=711"))
}

// claimUserNamespace makes this process look to itself as if it were in a user namespace. Docker then
// skips the device files in images, which gVisor cannot create, where it would refuse the image.
func claimUserNamespace() error {
	mapping := filepath.Join(stateDir, "uid_map")
	if err := os.WriteFile(mapping, []byte("0 0 4294967294\n"), 0o444); err != nil {
		return err
	}
	return os.NewSyscallError("mount over uid_map", unix.Mount(mapping, "/proc/self/uid_map", "", unix.MS_BIND, ""))
}

// standIn makes Docker run this program in place of the named one.
func standIn(name string) error {
	if err := os.Symlink(ownProgram, filepath.Join(programsDir, name)); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

// findOriginal returns the program that standIn hides.
func findOriginal(name string) (string, error) {
	for _, dir := range filepath.SplitList(os.Getenv("PATH")) {
		if path, err := exec.LookPath(filepath.Join(dir, name)); err == nil && dir != programsDir {
			return path, nil
		}
	}
	return "", fmt.Errorf("%s is not installed", name)
}
