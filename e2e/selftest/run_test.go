//go:build long

package selftest

import (
	"bufio"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/e2e/stack"
)

// run is one `coppice doctor --self-test`.
type run struct {
	t              *testing.T
	cmd            *exec.Cmd
	progress       *bufio.Scanner
	stdout, stderr strings.Builder
}

// start runs coppice, or a command line that ends in it. Go is not on its PATH.
func start(t *testing.T, coppice []string, dataDir string, flags ...string) *run {
	r := &run{t: t, cmd: exec.CommandContext(t.Context(), coppice[0], coppice[1:]...)}
	r.cmd.Args = append(append(r.cmd.Args, "doctor", "--self-test", "--isolation", stack.Isolation()), flags...)
	r.cmd.Env = []string{"PATH=/usr/bin:/bin", "COPPICE_DATA_DIR=" + dataDir}
	r.cmd.Stdout, r.cmd.SysProcAttr = &r.stdout, &syscall.SysProcAttr{Setpgid: true}
	r.cmd.Cancel = r.interrupt
	stderr, err := r.cmd.StderrPipe()
	require.NoError(t, err)
	r.progress = bufio.NewScanner(stderr)
	require.NoError(t, r.cmd.Start())
	t.Cleanup(func() {
		if r.wait(); t.Failed() {
			t.Logf("%s\n%s", &r.stderr, &r.stdout)
		}
	})
	return r
}

func built() []string { return []string{stack.Bin("coppice")} }

// interrupt does what Ctrl-C does.
func (r *run) interrupt() error { return syscall.Kill(-r.cmd.Process.Pid, syscall.SIGINT) }

// await returns once a check has begun.
func (r *run) await(check string) {
	r.t.Helper()
	for r.progress.Scan() {
		if fmt.Fprintln(&r.stderr, r.progress.Text()); strings.HasSuffix(r.progress.Text(), " "+check) {
			return
		}
	}
	require.FailNow(r.t, "the self-test ended before "+check)
}

// wait returns the exit code.
func (r *run) wait() int {
	for r.progress.Scan() {
		fmt.Fprintln(&r.stderr, r.progress.Text())
	}
	_ = r.cmd.Wait()
	return r.cmd.ProcessState.ExitCode()
}

// report is the documented JSON.
type report struct {
	OK   bool
	Host struct {
		System, Kernel string
		CgroupVersion  int `json:"cgroup_version"`
	}
	Isolation      string
	RuntimeVersion string `json:"runtime_version"`
	Checks         []struct {
		Name, Detail string
		OK           bool
	}
	Timings []struct {
		Name   string
		Median float64 `json:"median_ms"`
	}
}

// report waits for the exit code, and returns the report and the details of the failed checks.
func (r *run) report(exitCode int) (printed report, failed map[string]string) {
	r.t.Helper()
	require.Equal(r.t, exitCode, r.wait())
	require.NoError(r.t, json.Unmarshal([]byte(r.stdout.String()), &printed))
	assert.Equal(r.t, exitCode == 0, printed.OK)
	failed = map[string]string{}
	for _, check := range printed.Checks {
		if !check.OK {
			failed[check.Name] = check.Detail
		}
	}
	return printed, failed
}

var (
	ownCgroup = regexp.MustCompile(`(?m):/(coppice-[\w-]+)/(\w+)`)
	ownVolume = regexp.MustCompile(`^/run/tmp(/[\w-]+/)`)
)

// footprint notes the processes, control groups and loop devices that the run has now, while it has
// a sandbox. It returns a function that requires all of them to be gone.
func (r *run) footprint() (requireGone func()) {
	// marks are parts of the paths of the sandboxes' disks and of the volume.
	var pids, groups, marks []string
	require.Eventually(r.t, func() bool {
		pids = descendants(fmt.Sprint(r.cmd.Process.Pid))
		for _, pid := range pids {
			if found := ownCgroup.FindStringSubmatch(read("/proc/" + pid + "/cgroup")); found != nil {
				groups, marks = append(groups, found[1]), append(marks, found[2])
			}
		}
		return len(groups) > 0
	}, stack.Scaled(time.Minute), 20*time.Millisecond)
	for _, file := range loopFiles() {
		if found := ownVolume.FindStringSubmatch(file); found != nil {
			marks = append(marks, found[1])
		}
	}
	if stack.Isolation() == "gvisor" {
		// Only there is a loop device certain: a volume on btrfs needs none.
		require.Regexp(r.t, strings.Join(marks, "|"), strings.Join(loopFiles(), ""))
	}

	return func() {
		// The kernel frees loop devices asynchronously.
		require.EventuallyWithT(r.t, func(c *assert.CollectT) {
			for _, pid := range pids {
				assert.Empty(c, read("/proc/"+pid+"/cmdline"))
			}
			for _, group := range groups {
				version1, _ := filepath.Glob("/sys/fs/cgroup/*/" + group)
				assert.Empty(c, version1)
				assert.NoDirExists(c, "/sys/fs/cgroup/"+group)
			}
			for _, mark := range marks {
				assert.NotContains(c, strings.Join(loopFiles(), "")+read("/proc/self/mountinfo"), mark)
			}
		}, stack.Scaled(30*time.Second), 100*time.Millisecond)
	}
}

func descendants(pid string) (all []string) {
	lists, _ := filepath.Glob("/proc/" + pid + "/task/*/children")
	for _, list := range lists {
		for child := range strings.FieldsSeq(read(list)) {
			all = append(append(all, child), descendants(child)...)
		}
	}
	return all
}

func loopFiles() (files []string) {
	paths, _ := filepath.Glob("/sys/block/loop*/loop/backing_file")
	for _, path := range paths {
		files = append(files, read(path))
	}
	return files
}

// read returns nothing for a file that has gone.
func read(path string) string {
	text, _ := os.ReadFile(path)
	return string(text)
}
