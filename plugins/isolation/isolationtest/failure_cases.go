package isolationtest

import (
	"context"
	"os"
	"syscall"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
)

func testChannelRecreated(h *host) {
	s := h.boot()
	s.channel.close()
	s.listen()
	s.sh("true")

	// Also between a pause and its checkpoint, and after a restore.
	require.NoError(h.t, s.pause())
	s.channel.close()
	s.listen()
	restored := h.prepareRestore(s.snapshot()).start()
	s.sh("true")
	restored.channel.close()
	restored.listen()
	restored.sh("true")
}

func testAdoption(h *host) {
	s := h.boot()
	token := s.startTokenHolder()
	h.killPlugin()
	s.requireState(isolationv1.State_STATE_RUNNING)
	require.NoError(h.t, s.flushDisk())
	require.NoError(h.t, s.pause())
	h.killPlugin()
	s.requireFrozen()
	taken := s.snapshot()
	assert.Equal(h.t, token+" 2", s.askTokenHolder())
	assert.Equal(h.t, token+" 2", h.prepareRestore(taken).start().askTokenHolder())
	h.killPlugin()
}

// The plugin's host retries a call that is interrupted by the plugin's death.
func testKilledInMidCall(h *host) {
	for _, percent := range []time.Duration{15, 50, 85} {
		// killDuring times a reference call, and kills the plugin that percentage of the way into
		// another.
		killDuring := func(reference, call func() error) {
			h.t.Helper()
			began := time.Now()
			require.NoError(h.t, reference())
			pid, killed := h.plugin.PID(), make(chan error)
			time.AfterFunc(time.Since(began)*percent/100, func() { killed <- syscall.Kill(pid, syscall.SIGKILL) })
			err := call()
			require.NoError(h.t, <-killed)
			require.NoError(h.t, err)
			h.eventually("the plugin ends", func() bool { return syscall.Kill(pid, 0) != nil })
		}
		h.killInEachCall(killDuring)
	}
}

func (h *host) killInEachCall(killDuring func(reference, call func() error)) {
	twin, s := h.prepare(h.image), h.prepare(h.image)
	killDuring(twin.tryStart, s.tryStart)
	twin.bind()
	s.bind()
	s.sh("echo kept >/dev/shm/note")
	killDuring(twin.pause, s.pause)
	taken := snapshot{checkpoint: h.newDir()}
	killDuring(func() error { return twin.checkpoint(h.newDir()) }, func() error { return s.checkpoint(taken.checkpoint) })
	taken.disk = h.clone(s.request.GetDiskPath())
	killDuring(twin.resume, s.resume)
	s.sh("true")

	twin, restored := h.prepareRestore(taken), h.prepareRestore(taken)
	killDuring(twin.tryStart, restored.tryStart)
	restored.bind()
	assert.Equal(h.t, "kept", restored.sh("cat /dev/shm/note"))
	killDuring(twin.tryDestroy, restored.tryDestroy)
	restored.destroy()
}

func testCrash(h *host) {
	s := h.boot()
	wait := func(ctx context.Context) error {
		waited, err := h.driver.Wait(ctx, &isolationv1.WaitRequest{Handle: s.handle})
		assert.LessOrEqual(h.t, len(waited.GetDetail()), 1<<10)
		return err
	}
	pending := make(chan error, 1)
	go func() { pending <- wait(h.ctx) }()
	brief, cancel := context.WithTimeout(h.ctx, 100*time.Millisecond)
	defer cancel()
	h.requireCode(codes.DeadlineExceeded, wait(brief))
	require.Empty(h.t, pending)

	for _, pid := range s.processes() {
		_ = syscall.Kill(pid, syscall.SIGKILL)
	}
	require.NoError(h.t, <-pending)
	h.killPlugin()
	require.NoError(h.t, wait(h.ctx))
	s.requireState(isolationv1.State_STATE_ENDED)
	for _, err := range []error{s.pause(), s.resume(), s.flushDisk(), s.checkpoint(h.newDir())} {
		h.requireCode(codes.FailedPrecondition, err)
	}
	s.destroy()
	require.NoError(h.t, wait(h.ctx))
}

func testFailedStart(h *host) {
	for name, breakRequest := range map[string]func(*isolationv1.StartRequest){
		"no disk":    func(r *isolationv1.StartRequest) { require.NoError(h.t, os.Remove(r.GetDiskPath())) },
		"no daemon":  func(r *isolationv1.StartRequest) { r.GuestPath += "-missing" },
		"no network": func(r *isolationv1.StartRequest) { r.Network.NamespacePath += "-missing" },
	} {
		s := h.prepare(h.image)
		breakRequest(s.request)
		require.Error(h.t, s.tryStart(), name)
		s.destroy()
	}
	if h.described.GetCapabilities().GetMountsDisk() {
		s := h.prepare(h.image)
		require.NoError(h.t, os.WriteFile(s.request.GetDiskPath(), make([]byte, 1<<20), 0))
		require.Error(h.t, s.tryStart(), "no filesystem")
	}

	// A caller gives up at some point of a Start.
	for _, timeout := range []time.Duration{10 * time.Millisecond, 30 * time.Millisecond, 90 * time.Millisecond} {
		s := h.prepare(h.image)
		ctx, cancel := context.WithTimeout(h.ctx, h.scaled(timeout))
		_, _ = h.driver.Start(ctx, s.request)
		cancel()
		s.destroy()
	}

	_, err := h.driver.Destroy(h.ctx, &isolationv1.DestroyRequest{SandboxId: newID()})
	require.NoError(h.t, err, "an unknown id")
	_, err = h.driver.Destroy(h.ctx, &isolationv1.DestroyRequest{SandboxId: ".."})
	h.requireCode(codes.InvalidArgument, err)
}
