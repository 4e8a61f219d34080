package stack

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"syscall"

	"github.com/coppice/coppice/internal/baseimage"
)

const isolatedBy = "COPPICE_TEST_NAMESPACE"

// RunIsolated is a TestMain that runs tests in a network namespace with no route out.
// Its loopback also has the address, if any. What needs packages is for prepare to do.
func RunIsolated(address string, prepare, tests func() error) {
	run := tests
	if os.Getenv(isolatedBy) == "" {
		run = func() error { return isolate(address, prepare) }
	}
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "FAIL:", err)
		os.Exit(1)
	}
}

func isolate(address string, prepare func() error) error {
	if _, err := baseimage.Ensure(context.Background(), baseimage.CacheDir, io.Discard); err != nil {
		return err
	}
	if err := prepare(); err != nil {
		return err
	}
	cmd := exec.Command("sh", append([]string{"-ec", `ip link set lo up; [ -z "$0" ] || ip address add "$0" dev lo; exec "$@"`, address}, os.Args...)...)
	cmd.Env = append(os.Environ(), isolatedBy+"=1", "PATH="+os.Getenv("PATH")+":/usr/sbin:/sbin")
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
	return cmd.Run()
}
