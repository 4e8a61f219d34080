package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

func TestDevIsHiddenWhileOtherLaunchesStartProcesses(t *testing.T) {
	root := t.TempDir()
	require.NoError(t, os.Mkdir(filepath.Join(root, "dev"), 0o755))
	var launches errgroup.Group
	for range 8 {
		launches.Go(func() error {
			runtime.LockOSThread() // Its namespace ends with it.
			err := unix.Unshare(unix.CLONE_NEWNS)
			if err == nil {
				err = unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, "")
			}
			for i := 0; i < 100 && err == nil; i++ {
				if err = hideDev(root); err == nil {
					err = exec.Command("true").Run()
				}
			}
			return err
		})
	}
	require.NoError(t, launches.Wait())
}
