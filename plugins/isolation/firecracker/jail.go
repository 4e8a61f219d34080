package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/plugins/isolation/outlive"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
)

// The paths in a jail. Snapshots and running sandboxes refer to them, so they can never change.
const (
	jailAPI            = "/api.sock"
	jailKernel         = "/kernel"
	jailInitrd         = "/initrd"
	jailDisk           = "/disk"
	jailVsock          = "/vsock"
	jailChannel        = "/channel"
	jailState          = "/state"
	jailMemory         = "/memory"
	jailRestoredState  = "/restored-state"
	jailRestoredMemory = "/restored-memory"
	channelPort        = "52"
)

// A jail has this much space besides the jailer's copy of Firecracker. On arm64, the jailer also
// copies some dozens of files that describe the processor's caches.
const jailExtraBytes, jailInodes = 4 << 20, 128

// jail describes everything that one Firecracker can access. Its root is a small tmpfs in a private
// mount namespace, so it disappears when the process exits.
type jail struct {
	sandbox
	installed *installation
	firstUID  int
	cgroups   []string
	// network is nil for a VM without a network.
	network *isolationv1.Network
	// readable and writable map paths in the jail to paths on the host. Readable files must be
	// world-readable. Writable ones are given to the jail's user.
	readable, writable map[string]string
	// maxFileSize bounds the writable files.
	maxFileSize int64
	// channel is the socket that the guest's connections reach, if any.
	channel string
	console *os.File
}

// launch starts Firecracker and returns its process, which is not a child of this one.
func (j jail) launch(ctx context.Context) (firecracker outlive.Process, err error) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		// The thread is never unlocked, so it ends with this goroutine.
		runtime.LockOSThread()
		firecracker, err = j.launchFromThisThread(ctx)
	}()
	<-done
	return firecracker, err
}

func (j jail) launchFromThisThread(ctx context.Context) (outlive.Process, error) {
	uid, err := enterNetwork(j.network, j.firstUID)
	if err != nil {
		return outlive.Process{}, err
	}
	// This is where the jailer looks for the root.
	name := filepath.Base(j.installed.firecracker)
	rootDir := filepath.Join(j.dir, "jail", name, j.id, "root")
	if err := j.buildRoot(rootDir, uid); err != nil {
		return outlive.Process{}, err
	}
	// Open the root now: after the jailer's pivot_root, no path leads to it.
	root, err := os.OpenRoot(rootDir)
	if err != nil {
		return outlive.Process{}, err
	}
	defer root.Close()

	cmd := exec.CommandContext(ctx, j.installed.jailer, "--id", j.id, "--exec-file", j.installed.firecracker,
		"--uid", strconv.Itoa(uid), "--gid", strconv.Itoa(uid), "--chroot-base-dir", j.path("jail"), "--new-pid-ns",
		"--resource-limit", fmt.Sprintf("fsize=%d", max(j.maxFileSize, consoleSize)),
		"--", "--api-sock", jailAPI, "--level", "Error")
	cmd.Env, cmd.Dir = []string{}, "/"
	cmd.Stdout, cmd.Stderr = j.console, j.console
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if err = outlive.StartInGroups(cmd, j.cgroups); err == nil {
		err = cmd.Wait()
	}
	if err != nil {
		return outlive.Process{}, fmt.Errorf("run the jailer: %w", err)
	}
	written, err := root.ReadFile(name + ".pid")
	if err != nil {
		return outlive.Process{}, err
	}
	pid, err := strconv.Atoi(string(written))
	if err != nil {
		return outlive.Process{}, err
	}
	return outlive.Find(pid)
}

// buildRoot creates the jail's root, in a new mount namespace for this thread.
func (j jail) buildRoot(root string, uid int) error {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return os.NewSyscallError("unshare", err)
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
		return os.NewSyscallError("make mounts private", err)
	}
	if err := os.MkdirAll(root, 0o700); err != nil {
		return err
	}
	limits := fmt.Sprintf("mode=700,nr_inodes=%d,size=%d", jailInodes, j.installed.firecrackerSize+jailExtraBytes)
	if err := unix.Mount("jail", root, "tmpfs", unix.MS_NOSUID, limits); err != nil {
		return os.NewSyscallError("mount the jail", err)
	}
	var err error
	for inside, source := range j.readable {
		err = errors.Join(err, os.WriteFile(root+inside, nil, 0), bind(source, root+inside, unix.MS_RDONLY))
	}
	for inside, source := range j.writable {
		err = errors.Join(err, os.Chown(source, uid, -1), os.WriteFile(root+inside, nil, 0), bind(source, root+inside, 0))
	}
	if j.channel == "" {
		return err
	}
	// Mount the directory and not the socket, so that a recreated socket is found.
	dir, socket := filepath.Split(j.channel)
	return errors.Join(err,
		os.Chown(dir, uid, -1),
		os.Mkdir(root+jailChannel, 0),
		bind(dir, root+jailChannel, unix.MS_RDONLY),
		os.Symlink(filepath.Join(jailChannel, socket), root+jailVsock+"_"+channelPort),
	)
}

func bind(source, target string, flags uintptr) error {
	err := unix.Mount(source, target, "", unix.MS_BIND, "")
	if err == nil {
		err = unix.Mount("", target, "", flags|unix.MS_BIND|unix.MS_REMOUNT|unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, "")
	}
	if err != nil {
		return fmt.Errorf("mount %s in the jail: %w", source, err)
	}
	return nil
}
