package baseimage

import (
	"os/exec"
	"syscall"
)

// runIsolated runs cmd in its own mount namespace and process group, so that an interrupted
// build leaves no mount or process behind.
func runIsolated(cmd *exec.Cmd) error {
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Unshareflags: syscall.CLONE_NEWNS}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	return cmd.Run()
}
