// Package confine runs a copy of this program in new PID, mount and network namespaces. It can
// reach no other process, no stack's sockets and no network but a loopback of its own. When it
// ends, for whatever reason, the kernel ends its processes and frees its mounts and loop devices.
package confine

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"syscall"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const (
	// initRole and workRole are first arguments, which say what a copy of the program is for.
	initRole, workRole = "confined-init", "confined-work"
	// tempDir is short, because the path of a socket is limited.
	tempDir = "/run/tmp"
)

// Run runs the work that was given to Main, with dir as its temporary directory and only PATH from
// the environment. The work is killed when ctx ends or this process dies.
func Run(ctx context.Context, dir string, stdin io.Reader, stdout io.Writer) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	cmd := exec.CommandContext(ctx, self, initRole, dir)
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "TMPDIR=" + tempDir}
	cmd.Stdin, cmd.Stdout, cmd.Stderr = stdin, stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWPID | unix.CLONE_NEWNS | unix.CLONE_NEWNET,
		// Only this process gets the terminal's signals.
		Setsid:    true,
		Pdeathsig: syscall.SIGKILL,
	}
	// Pdeathsig fires when the thread that forked exits.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := cmd.Start(); err != nil {
		return fmt.Errorf("make PID, mount and network namespaces, which needs a host or a privileged container: %w", err)
	}
	if err := cmd.Wait(); err != nil {
		return fmt.Errorf("the checks stopped with %w: standard error has the cause", err)
	}
	return nil
}

// Main must be called first in main. In a copy that Run started, it does not return.
func Main(work func() error) {
	var err error
	switch args := os.Args[1:]; {
	case len(args) == 2 && args[0] == initRole && os.Getpid() == 1:
		if err = setUp(args[1]); err == nil {
			err = runAsInit()
		}
	case len(args) == 1 && args[0] == workRole && os.Getppid() == 1:
		err = work()
	default:
		return
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

func setUp(dir string) error {
	// Nothing that is mounted here may propagate to the host, so this comes first.
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
		return fmt.Errorf("separate the mounts from the host's: %w", err)
	}
	// The new /run may hide dir.
	if err := os.Chdir(dir); err != nil {
		return err
	}
	if err := errors.Join(
		os.NewSyscallError("mount /proc", unix.Mount("proc", "/proc", "proc", 0, "")),
		os.NewSyscallError("mount /run", unix.Mount("tmpfs", "/run", "tmpfs", 0, "mode=755")),
	); err != nil {
		return err
	}
	loopback, err := netlink.LinkByName("lo")
	if err != nil {
		return err
	}
	return errors.Join(
		netlink.LinkSetUp(loopback),
		os.Mkdir(tempDir, 0o755),
		os.NewSyscallError("mount "+tempDir, unix.Mount(".", tempDir, "", unix.MS_BIND, "")),
		os.Chdir("/"),
		// If memory runs out, the kernel picks from these processes before the host's others.
		os.WriteFile("/proc/self/oom_score_adj", []byte("1000"), 0),
	)
}

// runAsInit starts the work, and reaps orphans until that ends. Sandboxes are orphans by design.
func runAsInit() error {
	work, err := os.StartProcess("/proc/self/exe", []string{os.Args[0], workRole}, &os.ProcAttr{Files: []*os.File{os.Stdin, os.Stdout, os.Stderr}})
	if err != nil {
		return err
	}
	for {
		var status unix.WaitStatus
		switch pid, err := unix.Wait4(-1, &status, 0, nil); {
		case err != nil && !errors.Is(err, unix.EINTR):
			return os.NewSyscallError("wait4", err)
		case pid == work.Pid && status.Signaled():
			return fmt.Errorf("the checks were ended by a signal: %s", status.Signal())
		case pid == work.Pid:
			os.Exit(status.ExitStatus())
		}
	}
}
