package isolationtest

import (
	"context"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/testbed"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func testDescribe(h *host) {
	described, err := h.driver.Describe(h.ctx, &isolationv1.DescribeRequest{})
	require.NoError(h.t, err)
	assert.NotEmpty(h.t, described.GetReason())
	for _, key := range []string{"driver", "build", "cpu"} {
		assert.NotEmpty(h.t, described.GetCompatibility()[key], key)
	}
	other, err := h.newHost(h.t).driver.Describe(h.ctx, &isolationv1.DescribeRequest{})
	require.NoError(h.t, err)
	assert.Equal(h.t, described.GetCompatibility(), other.GetCompatibility())
	capabilities := described.GetCapabilities()
	assert.False(h.t, capabilities.GetGuestKernel() && capabilities.GetMountsDisk(), "the host would mount what a guest kernel wrote")
}

func testBoot(h *host) {
	s := h.boot()
	s.requireState(isolationv1.State_STATE_RUNNING)
	s.sh("test -c /dev/null -a -c /dev/urandom -a -k /dev/shm -a -e /dev/pts/ptmx -a -d /sys/devices -a -d /proc/1; echo marker >/root/marker")
	assert.Equal(h.t, "1000\n0", s.run(&coppicev1.Command{Args: []string{"sh", "-ec", "id -u; sudo -n id -u"}, User: "user"}))
	s.requireNetwork()

	var cpus, memoryKiB int
	_, err := fmt.Sscanf(s.sh("nproc; grep MemTotal /proc/meminfo"), "%d\nMemTotal: %d", &cpus, &memoryKiB)
	require.NoError(h.t, err)
	assert.LessOrEqual(h.t, cpus, guestCPUs)
	assert.LessOrEqual(h.t, memoryKiB<<10, guestMemory)
	assert.Greater(h.t, memoryKiB<<10, guestMemory*3/4, "a guest kernel keeps only a little")

	s.start()
	assert.Equal(h.t, "marker", s.sh("cat /root/marker"), "a repeated Start finds the same sandbox")
	s.requireApartFromPlugin()
	s.destroy()
	s.requireState(isolationv1.State_STATE_ENDED)
}

// requireNetwork checks that a connection reaches the gateway's namespace, which refuses it.
// Without a working link, it would be unreachable or would time out.
func (s *sandbox) requireNetwork() {
	s.t.Helper()
	assert.Equal(s.t, "ECONNREFUSED", s.sh(fmt.Sprintf(
		`python3 -ISc 'import _socket, errno; print(errno.errorcode[_socket.socket().connect_ex(("%s", 443))])'`,
		s.request.GetNetwork().GetGatewayAddress())))
}

func (s *sandbox) requireApartFromPlugin() {
	plugin := strconv.Itoa(s.plugin.PID())
	pluginMounts, err := os.Readlink("/proc/" + plugin + "/ns/mnt")
	require.NoError(s.t, err)
	const parentField, sessionField = 1, 3
	statOf := func(pid string) []string {
		stat, _ := os.ReadFile("/proc/" + pid + "/stat")
		return strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:]))
	}
	checked := 0
	for _, member := range s.processes() {
		pid := strconv.Itoa(member)
		mounts, _ := os.Readlink("/proc/" + pid + "/ns/mnt")
		groups, _ := os.ReadFile("/proc/" + pid + "/cgroup")
		stat := statOf(pid)
		if mounts == "" || len(stat) == 0 {
			continue // It has ended.
		}
		checked++
		assert.NotEqual(s.t, plugin, stat[parentField], "parent")
		assert.NotEqual(s.t, statOf(plugin)[sessionField], stat[sessionField], "session")
		assert.NotEqual(s.t, pluginMounts, mounts, "mount namespace")
		assert.Equal(s.t, len(s.request.GetCgroupDirs()), strings.Count(string(groups), s.request.GetSandboxId()), "%s", groups)
	}
	assert.Positive(s.t, checked)
	assert.Empty(s.t, filesThatMention("/proc/"+plugin+"/task/*/cgroup", s.request.GetSandboxId()), "the plugin is in the sandbox's control group")
}

// The mount points of this image are links to a directory that the host has too.
func testSymlinkedMountPoints(h *host) {
	outside := testbed.Dir(h.t)
	s := h.prepare(h.image)
	debugfs := func(request string) { testbed.Run(h.t, "debugfs", "-w", "-R", request, s.request.GetDiskPath()) }
	debugfs("symlink /dev/.coppice " + outside)
	for _, dir := range []string{"/proc", "/sys"} {
		debugfs("rmdir " + dir)
		debugfs("symlink " + dir + " " + outside)
	}
	require.Contains(h.t, testbed.Run(h.t, "debugfs", "-R", "stat /proc", s.request.GetDiskPath()), outside)
	s.start().sh("test -d /proc/1")
	entries, err := os.ReadDir(outside)
	require.NoError(h.t, err)
	assert.Empty(h.t, entries)
}

func testPauseAndResume(h *host) {
	s := h.boot()
	require.NoError(h.t, s.resume(), "resuming a running sandbox")
	for range 2 {
		require.NoError(h.t, s.pause())
		require.NoError(h.t, s.pause())
		s.requireFrozen()
		require.NoError(h.t, s.resume())
		s.requireState(isolationv1.State_STATE_RUNNING)
		s.sh("true")
		require.NoError(h.t, s.resume())
	}
	require.NoError(h.t, s.pause(), "so that a paused sandbox is destroyed")
}

func (s *sandbox) requireFrozen() {
	s.t.Helper()
	s.requireState(isolationv1.State_STATE_PAUSED)
	ctx, cancel := context.WithTimeout(s.ctx, s.scaled(100*time.Millisecond))
	defer cancel()
	_, err := guestv1.NewWorkServiceClient(s.channel.conn).ListProcesses(ctx, &guestv1.ListProcessesRequest{})
	require.Contains(s.t, []codes.Code{codes.DeadlineExceeded, codes.Unavailable}, status.Code(err), "a paused guest answered")
}

func testFlushDisk(h *host) {
	s := h.boot()
	for _, paused := range []bool{false, true} {
		digest := s.sh("head -c 3000000 /dev/urandom | tee /tmp/data | sha256sum")
		s.flushGuest()
		if paused {
			require.NoError(h.t, s.pause())
		}
		require.NoError(h.t, s.flushDisk())
		copied := h.prepare(s.request.GetDiskPath()).start()
		assert.Equal(h.t, digest, copied.sh("sha256sum </tmp/data"))
	}
}

func testDiskMark(h *host) {
	s := h.boot()
	mark := func(script string, keepOrder bool) uint64 {
		s.sh(script)
		s.flushGuest()
		flushed, err := s.driver.FlushDisk(s.ctx, &isolationv1.FlushDiskRequest{Handle: s.handle, KeepOrder: keepOrder})
		require.NoError(h.t, err)
		return flushed.GetDiskMark()
	}
	first := mark("echo one >/tmp/file", false)
	assert.Equal(h.t, first, mark("cat /tmp/file; ls -R /usr/lib", true), "after reads")
	assert.Equal(h.t, first, mark("sync", false), "after a flush")
	if second := mark("echo two >/tmp/file", true); first != 0 && second != 0 {
		assert.NotEqual(h.t, first, second, "after a write")
	}
}
