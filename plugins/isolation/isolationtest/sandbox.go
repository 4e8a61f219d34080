package isolationtest

import (
	"context"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/cgroup"
	"github.com/coppice/coppice/internal/sandboxnet"
	"github.com/coppice/coppice/internal/testbed"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
)

const (
	guestCPUs      = 2
	guestMemory    = 512 << 20
	guestProcesses = 256
)

// hostLimits is the guest's size with the node's headroom.
var hostLimits = cgroup.Limits{CPUs: guestCPUs, MemoryBytes: guestMemory + 256<<20, Processes: 4*guestProcesses + 512}

type sandbox struct {
	*host
	request *isolationv1.StartRequest
	handle  *isolationv1.Handle
	slot    string
	channel *channel
}

// prepare creates everything that the node supplies, with a clone of image as the disk.
func (h *host) prepare(image string) *sandbox {
	t, id := h.t, newID()
	cgroupDirs, err := h.cgroups.Create(id, hostLimits)
	t.Cleanup(func() { assert.NoError(t, h.cgroups.Remove(id)) })
	require.NoError(t, err)
	s := &sandbox{host: h, slot: testbed.Dir(t)}
	network, err := sandboxnet.CreateSlot(s.slot, h.described.GetCapabilities().GetNetworkDevice())
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, sandboxnet.RemoveSlot(s.slot)) })

	s.request = &isolationv1.StartRequest{
		SandboxId:   id,
		DiskPath:    h.clone(image),
		Resources:   &isolationv1.Resources{Cpus: guestCPUs, MemoryBytes: guestMemory},
		Network:     network,
		CgroupDirs:  cgroupDirs,
		GuestPath:   h.config.Guest,
		ChannelPath: filepath.Join(testbed.Dir(t), "guest.sock"),
	}
	s.listen()
	t.Cleanup(s.destroy)
	return s
}

func (h *host) boot() *sandbox { return h.prepare(h.image).start() }

// snapshot is a checkpoint and the disk from the same pause.
type snapshot struct{ checkpoint, disk string }

func (h *host) prepareRestore(from snapshot) *sandbox {
	s := h.prepare(from.disk)
	s.request.CheckpointDir = from.checkpoint
	return s
}

func (s *sandbox) tryStart() error {
	started, err := s.driver.Start(s.ctx, s.request)
	s.handle = started.GetHandle()
	return err
}

func (s *sandbox) start() *sandbox {
	s.t.Helper()
	require.NoError(s.t, s.tryStart())
	require.Equal(s.t, s.request.GetSandboxId(), s.handle.GetSandboxId())
	s.bind()
	return s
}

func (s *sandbox) pause() error {
	_, err := s.driver.Pause(s.ctx, &isolationv1.PauseRequest{Handle: s.handle})
	return err
}

func (s *sandbox) resume() error {
	_, err := s.driver.Resume(s.ctx, &isolationv1.ResumeRequest{Handle: s.handle})
	return err
}

func (s *sandbox) checkpoint(dir string) error {
	_, err := s.driver.Checkpoint(s.ctx, &isolationv1.CheckpointRequest{Handle: s.handle, CheckpointDir: dir})
	return err
}

func (s *sandbox) flushDisk() error {
	_, err := s.driver.FlushDisk(s.ctx, &isolationv1.FlushDiskRequest{Handle: s.handle})
	return err
}

func (s *sandbox) requireState(want isolationv1.State) {
	s.t.Helper()
	inspected, err := s.driver.Inspect(s.ctx, &isolationv1.InspectRequest{Handle: s.handle})
	require.NoError(s.t, err)
	require.Equal(s.t, want.String(), inspected.GetState().String())
}

// snapshot leaves the sandbox running. It does not flush the guest first, since
// a checkpoint must hold unsynced writes too.
func (s *sandbox) snapshot() snapshot {
	s.t.Helper()
	dir := s.newDir()
	require.NoError(s.t, s.pause())
	require.NoError(s.t, s.checkpoint(dir))
	s.requireState(isolationv1.State_STATE_PAUSED)
	taken := snapshot{checkpoint: dir, disk: s.clone(s.request.GetDiskPath())}
	require.NoError(s.t, s.resume())
	return taken
}

// processes lists the sandbox's processes on the host.
func (s *sandbox) processes() []int {
	members, err := os.ReadFile(filepath.Join(s.request.GetCgroupDirs()[0], "cgroup.procs"))
	require.NoError(s.t, err)
	var pids []int
	for member := range strings.FieldsSeq(string(members)) {
		pid, err := strconv.Atoi(member)
		require.NoError(s.t, err)
		pids = append(pids, pid)
	}
	return pids
}

// tryDestroy has a timeout of its own, so that it cleans up after a hang.
func (s *sandbox) tryDestroy() error {
	ctx, cancel := context.WithTimeout(context.Background(), s.scaled(caseTimeout))
	defer cancel()
	_, err := s.driver.Destroy(ctx, &isolationv1.DestroyRequest{SandboxId: s.request.GetSandboxId()})
	return err
}

// destroy also checks that nothing of the sandbox is left.
func (s *sandbox) destroy() {
	require.NoError(s.t, s.tryDestroy())
	id := s.request.GetSandboxId()
	assert.Empty(s.t, s.processes(), "processes in the control group")
	assert.Empty(s.t, filesThatMention("/proc/[0-9]*/cmdline", id), "processes")
	assert.Empty(s.t, filesThatMention("/proc/self/mountinfo", s.dir), "mounts")
	assert.Empty(s.t, filesThatMention("/sys/block/loop*/loop/backing_file", s.request.GetDiskPath()), "loop devices")
	assert.NoError(s.t, filepath.WalkDir(s.stateDir(), func(path string, _ fs.DirEntry, err error) error {
		assert.NotContains(s.t, path, id, "files")
		return err
	}))
}

func filesThatMention(pattern, text string) []string {
	paths, _ := filepath.Glob(pattern)
	var found []string
	for _, path := range paths {
		// These files come and go.
		if content, _ := os.ReadFile(path); strings.Contains(string(content), text) {
			found = append(found, path)
		}
	}
	return found
}
