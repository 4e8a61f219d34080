package isolationtest

import (
	_ "embed" // For token_holder.py.
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/testbed"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
)

//go:embed token_holder.py
var tokenHolder string

// startTokenHolder starts token_holder.py, queries it once, and returns its token.
func (s *sandbox) startTokenHolder() string {
	s.spawn("python3", "-c", tokenHolder)
	s.sh("until test -e /root/token_holder.ready; do sleep 0.02; done")
	token, count, _ := strings.Cut(s.askTokenHolder(), " ")
	require.Equal(s.t, "1", count)
	return token
}

func (s *sandbox) askTokenHolder() string {
	s.t.Helper()
	return s.sh(`python3 -ISc 'import _socket as s; c = s.socket(s.AF_UNIX); c.connect("/root/token_holder.sock"); print(c.recv(9999).decode())'`)
}

func testCheckpointAndRestore(h *host) {
	parent := h.boot()
	token := parent.startTokenHolder()
	parent.sh("echo before >/tmp/note")
	taken := parent.snapshot()
	parent.sh("echo after >/tmp/note")
	require.Equal(h.t, token+" 2", parent.askTokenHolder())

	files, err := os.ReadDir(taken.checkpoint)
	require.NoError(h.t, err)
	for _, file := range files {
		info, err := file.Info()
		require.NoError(h.t, err)
		assert.True(h.t, info.Mode().IsRegular() && info.Mode()&0o040 != 0, "%s is %s", file.Name(), info.Mode())
	}

	children := []*sandbox{h.prepareRestore(taken).start(), h.prepareRestore(taken).start(), h.prepareRestore(taken)}
	require.NoError(h.t, children[2].tryStart())
	require.NoError(h.t, os.RemoveAll(taken.checkpoint))
	children[2].bind()
	for i, child := range children {
		child.requireState(isolationv1.State_STATE_RUNNING)
		assert.Equal(h.t, token+" 2", child.askTokenHolder())
		assert.Equal(h.t, "before", child.sh(fmt.Sprintf("cat /tmp/note; echo %d >/tmp/note", i)))
	}
	assert.Equal(h.t, "after", parent.sh("cat /tmp/note"))
	parent.destroy()

	grandchild := h.prepareRestore(children[2].snapshot()).start()
	assert.Equal(h.t, token+" 3", grandchild.askTokenHolder())
	assert.Equal(h.t, "2", grandchild.sh("cat /tmp/note"))
	grandchild.requireNetwork()
}

// Whatever happens between Prepare and Start, the sandbox is restored.
func testPreparedRestore(h *host) {
	prepare := func(from snapshot) *sandbox {
		s := h.prepare(from.disk)
		if h.described.GetCapabilities().GetPrepares() {
			disk := s.request.GetDiskPath()
			require.NoError(h.t, os.Rename(disk, disk+".later"))
			_, err := h.driver.Prepare(h.ctx, &isolationv1.PrepareRequest{Start: s.request})
			require.NoError(h.t, errors.Join(err, os.Rename(disk+".later", disk)))
		}
		s.request.CheckpointDir = from.checkpoint
		return s
	}
	parent := h.boot()
	parent.sh("echo kept | tee /dev/shm/note >/root/note")
	taken := parent.snapshot()
	child := prepare(taken).start()
	child.requireNetwork()
	assert.Equal(h.t, parent.sh("ls -A / /.. /dev"), child.sh("ls -A / /.. /dev"))
	child.sh("echo more >>/root/note")
	assert.Equal(h.t, "kept\nmore", h.prepareRestore(child.snapshot()).start().sh("cat /root/note"))
	prepare(taken).destroy()

	orphan := prepare(taken)
	h.killPlugin()
	assert.Equal(h.t, "kept", orphan.start().sh("cat /dev/shm/note"))

	empty := prepare(snapshot{checkpoint: h.newDir(), disk: taken.disk})
	h.requireCode(codes.FailedPrecondition, empty.tryStart())

	// The checkpoint has another guest daemon than the node's.
	older := h.prepare(h.image)
	older.request.GuestPath = filepath.Join(h.newDir(), "guest")
	testbed.Run(h.t, "sh", "-c", `{ cat "$0"; echo older; } >"$1" && chmod 755 "$1"`, h.config.Guest, older.request.GetGuestPath())
	older.start().sh("echo older >/dev/shm/note")
	assert.Equal(h.t, "older", prepare(older.snapshot()).start().sh("cat /dev/shm/note"))
}

// The checkpoint is copied as the snapshotter would, to a host that has never
// seen its guest daemon.
func testRestoreElsewhere(h *host) {
	original := h.prepare(h.image)
	original.request.GuestPath = filepath.Join(h.newDir(), "guest")
	testbed.Run(h.t, "cp", h.config.Guest, original.request.GetGuestPath())
	token := original.start().startTokenHolder()
	require.NoError(h.t, os.Remove(original.request.GetGuestPath()))
	taken := original.snapshot()
	original.destroy()

	other := h.newHost(h.t)
	moved := snapshot{checkpoint: other.newDir(), disk: taken.disk}
	testbed.Run(h.t, "cp", "--recursive", "--no-preserve=all", taken.checkpoint+"/.", moved.checkpoint)
	require.NoError(h.t, os.RemoveAll(taken.checkpoint))

	empty := other.prepareRestore(snapshot{checkpoint: other.newDir(), disk: taken.disk})
	other.requireCode(codes.FailedPrecondition, empty.tryStart())
	larger := other.prepareRestore(moved)
	larger.request.Resources.MemoryBytes += 64 << 20
	other.requireCode(codes.FailedPrecondition, larger.tryStart())

	restored := other.prepareRestore(moved)
	restored.request.GuestPath = "/bin/false"
	assert.Equal(h.t, token+" 2", restored.start().askTokenHolder())
}

func testFailedCheckpoint(h *host) {
	s := h.boot()
	token := s.startTokenHolder()
	h.requireCode(codes.FailedPrecondition, s.checkpoint(h.newDir()))

	full := testbed.Dir(h.t)
	testbed.Run(h.t, "mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", full)
	h.t.Cleanup(func() { testbed.Run(h.t, "umount", "--lazy", full) })
	require.NoError(h.t, s.pause())
	require.Error(h.t, s.checkpoint(full))
	s.requireState(isolationv1.State_STATE_PAUSED)
	require.NoError(h.t, s.resume())
	assert.Equal(h.t, token+" 2", s.askTokenHolder())
	assert.Equal(h.t, token+" 3", h.prepareRestore(s.snapshot()).start().askTokenHolder())
}

// A driver may be unable to save some open files, but must then leave the sandbox unchanged.
func testUnusualOpenFiles(h *host) {
	s := h.boot()
	for _, script := range []string{
		"mkdir gone; cd gone; rmdir ../gone",
		"echo old >a; exec 5<a; echo new >b; mv b a",
		"exec 5>unreadable; chmod 0 unreadable",
		"truncate -s 2G huge; exec 5<huge; rm huge",
		"mkfifo pipe; exec 5<>pipe; rm pipe",
	} {
		holder := s.sh("cd /tmp; " + script + "; sleep 9999 >/dev/null 2>&1 & echo $!")
		taken := snapshot{checkpoint: h.newDir()}
		require.NoError(h.t, s.pause())
		refusal := s.checkpoint(taken.checkpoint)
		taken.disk = h.clone(s.request.GetDiskPath())
		require.NoError(h.t, s.resume(), "%s: %v", script, refusal)
		if refusal == nil {
			h.prepareRestore(taken).start().sh("kill " + holder)
		} else {
			assert.Contains(h.t, []codes.Code{codes.ResourceExhausted, codes.FailedPrecondition}, status.Code(refusal), "%s: %v", script, refusal)
		}
		s.sh(fmt.Sprintf("kill %s; while test -e /proc/%[1]s; do sleep 0.01; done", holder))
	}
	s.snapshot()
}

// No traffic wakes this daemon, so it must notice by itself if the checkpoint has
// ended its connection.
func testIdleCheckpoint(h *host) {
	s := h.boot()
	time.Sleep(h.scaled(200 * time.Millisecond))
	s.snapshot()
	s.sh("true")
}
