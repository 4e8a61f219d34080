package outlive

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// StartInGroups starts a command directly in control groups, since moving a process into one waits
// for an RCU grace period. Under version 1, the calling thread joins them permanently, so it must
// be locked and must exit afterwards. The command must have a SysProcAttr.
func StartInGroups(cmd *exec.Cmd, dirs []string) error {
	for _, dir := range dirs {
		group, err := os.Open(dir)
		if err != nil {
			return fmt.Errorf("join a control group: %w", err)
		}
		defer group.Close()
		var filesystem unix.Statfs_t
		if err := unix.Fstatfs(int(group.Fd()), &filesystem); err != nil {
			return os.NewSyscallError("fstatfs", err)
		}
		switch filesystem.Type {
		case unix.CGROUP2_SUPER_MAGIC:
			cmd.SysProcAttr.UseCgroupFD, cmd.SysProcAttr.CgroupFD = true, int(group.Fd())
		case unix.CGROUP_SUPER_MAGIC:
			if err := os.WriteFile(filepath.Join(dir, "tasks"), []byte("0"), 0); err != nil {
				return fmt.Errorf("join a control group: %w", err)
			}
		default:
			return fmt.Errorf("%s is not a control group", dir)
		}
	}
	return cmd.Start()
}

// KillGroup kills a control group's processes, and waits until there are none. The group is the
// only list of them that is complete at every point of a launch.
func KillGroup(ctx context.Context, cgroupDir string) error {
	return Until(ctx, func() (bool, error) {
		members, err := Members(cgroupDir)
		for _, pid := range members {
			_ = unix.Kill(pid, unix.SIGKILL)
		}
		return len(members) == 0, err
	})
}

// Members lists a control group's processes. A missing group has none.
func Members(cgroupDir string) (pids []int, _ error) {
	members, err := os.ReadFile(filepath.Join(cgroupDir, "cgroup.procs"))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for member := range strings.FieldsSeq(string(members)) {
		// The plugin is listed while its launching thread is in the group.
		if pid, _ := strconv.Atoi(member); pid > 0 && pid != os.Getpid() {
			pids = append(pids, pid)
		}
	}
	return pids, err
}
