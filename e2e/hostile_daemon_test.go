//go:build long

package e2e

import (
	"context"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/e2e/stack"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// withHostileDaemons starts a stack whose sandboxes run guest/hostile.
func withHostileDaemons(t *testing.T) *rig {
	program := filepath.Join(t.TempDir(), "hostile")
	build := exec.CommandContext(t.Context(), "go", "build", "-ldflags=-s", "-o", program, "../guest/hostile")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	output, err := build.CombinedOutput()
	require.NoError(t, err, "%s", output)
	return private(t, stack.Options{Settings: map[string]any{
		"node.guest_path": program, "node.pool_size": 1, "node.guest_timeout": stack.Scaled(4 * time.Second),
	}})
}

func TestASessionWithAnOlderDaemonSleepsOnlyWithoutProcesses(t *testing.T) {
	t.Parallel()
	r := withHostileDaemons(t)
	r.reconfigure("scheduler.default_idle.pause_after", stack.Scaled(3*time.Second))
	empty, working := r.create(), r.create()
	working.start(bash("sleep 330"))
	for _, s := range []session{empty, working} {
		s.must(s.Files.StatFile(s.ctx, &v1.StatFileRequest{Session: s.id, Location: &v1.Location{Path: "/hostile/outdated"}}))
	}
	r.requireNoSleep(empty, map[session]string{working: "a process that may be working"})
}

func TestPromise11AReplacedDaemon(t *testing.T) {
	r := withHostileDaemons(t)
	neighbour := r.create()
	token := neighbour.mark()
	for _, c := range []struct {
		vice    string
		provoke func(e2bSandbox)
		// restore is why the daemon cannot be brought back, if it cannot.
		restore string
	}{
		{"impostor", triggerImpostor, `guest daemon failed: come back later\.{1,500}$`},
		{"swollen", triggerOversized, "guest daemon failed.*larger"},
		{"endless", triggerEndless, ""},
		{"verbose", triggerVerbose, ""},
		{"flood", triggerFlood, ""},
		{"stall", triggerStall, "guest daemon did not answer"},
		{"babble", triggerGarbage, ""},
	} {
		r.run(c.vice, func(t *testing.T, r *rig) {
			s := r.createForE2B()
			s.sh("echo kept >file && sync file")
			s.must(s.Files.StatFile(s.ctx, &v1.StatFileRequest{Session: s.id, Location: &v1.Location{Path: "/hostile/" + c.vice}}))
			c.provoke(s)
			session{r, neighbour.id}.requireMark(token)

			s.suspend()
			if c.restore != "" {
				assert.Regexp(t, c.restore, s.tryRestore())
			}
			// A boot brings a new daemon.
			s.must(s.Sessions.RestoreSession(s.ctx, &v1.RestoreSessionRequest{Session: s.id, DiskOnly: true}))
			assert.Equal(t, "kept", s.sh("cat file"))
			s.must(s.Files.StatFile(s.ctx, &v1.StatFileRequest{Session: s.id, Location: &v1.Location{Path: "/hostile/" + c.vice}}))
			s.remove()
			r.requireBoundedMemory()
		})
	}
	neighbour.requireMark(token)
	assert.EqualValues(t, 1, neighbour.get().GetGeneration())
}

func triggerImpostor(s e2bSandbox) {
	const tries = 3
	for range tries {
		refused(s.t, errorOf(s.Start(s.ctx, s.id, &v1.Command{Args: []string{"hidden"}})), codes.Unknown, "revoked")
		_, err := s.Files.MakeDirectory(s.ctx, &v1.MakeDirectoryRequest{Session: s.id, Location: &v1.Location{Path: "hidden"}})
		refused(s.t, err, codes.ResourceExhausted, "come back")
		assert.Empty(s.t, status.Convert(err).Details())
	}
	s.eventually(func(c *assert.CollectT) {
		records, err := client.Collect(s.ListAuditRecords(s.ctx, &v1.ListAuditRecordsRequest{Session: s.id}))
		require.NoError(c, err)
		failures := 0
		for _, record := range records {
			if record.GetError() != "" {
				failures++
			}
		}
		assert.Equal(c, 2*tries, failures, "the daemon has kept calls out of the audit log")
	})
}

func triggerOversized(s e2bSandbox) {
	_, err := s.Files.ListDirectory(s.ctx, &v1.ListDirectoryRequest{Session: s.id, Location: &v1.Location{Path: "/"}})
	assert.ErrorContains(s.t, err, "guest daemon sent over 16384 entries")
	_, err = s.Processes.ListProcesses(s.ctx, &v1.ListProcessesRequest{Session: s.id})
	assert.ErrorContains(s.t, err, "guest daemon sent over 16384 entries")
}

func triggerEndless(s e2bSandbox) {
	s.envd("filesystem.Filesystem/ListDir", `{"path": "/", "depth": 2}`).is(http.StatusTooManyRequests, "32 MiB")
	s.envd("process.Process/List", `{}`).is(http.StatusTooManyRequests, "32 MiB")

	watcher := s.envd("filesystem.Filesystem/CreateWatcher", `{"path": "/"}`).is(http.StatusOK, "watcherId")
	s.eventually(func(c *assert.CollectT) {
		// A poll would make room, so the watch's end is seen by the session having no client.
		live, err := s.Sessions.GetSession(s.ctx, &v1.GetSessionRequest{Session: s.id, Live: true})
		require.NoError(c, err)
		assert.Positive(c, live.GetSession().GetActivity().GetIdleFor().AsDuration())
	})
	s.envd("filesystem.Filesystem/GetWatcherEvents", watcher).is(http.StatusOK, "events")
	s.envd("filesystem.Filesystem/GetWatcherEvents", watcher).is(http.StatusTooManyRequests, "4 MiB")
}

func triggerVerbose(s e2bSandbox) {
	err := s.WatchDirectory(s.ctx, s.id, &v1.Location{Path: "/"}, false, func(*v1.FileEvent) error { return nil })
	refused(s.t, err, codes.DataLoss, "daemon")
}

// triggerFlood leaves readers that have stopped reading, until the test ends.
func triggerFlood(s e2bSandbox) {
	for range 4 {
		stream, err := s.Processes.AttachProcess(s.ctx, &v1.AttachProcessRequest{Session: s.id, ProcessId: "any"})
		require.NoError(s.t, err)
		s.must(stream.Recv())
	}
	// It has all the time that it needs to flood those too.
	_, err := s.Attach(s.ctx, s.id, "any", nil, client.Streams{})
	refused(s.t, err, codes.Internal, "ended before the process")
}

func triggerStall(s e2bSandbox) {
	ctx, cancel := context.WithTimeout(s.ctx, time.Second)
	defer cancel()
	var calls sync.WaitGroup
	for range 200 {
		calls.Go(func() {
			assert.Equal(s.t, codes.DeadlineExceeded, status.Code(errorOf(s.Run(ctx, s.id, bash("true"), client.Streams{}))))
		})
	}
	calls.Wait()
}

func triggerGarbage(s e2bSandbox) {
	openFiles := func() int {
		entries, err := os.ReadDir(s.proc("node", "fd"))
		require.NoError(s.t, err)
		return len(entries)
	}
	before := openFiles()
	for range 30 {
		time.Sleep(100 * time.Millisecond)
		require.Less(s.t, openFiles(), before+25, "the node keeps connections that it has replaced")
	}
}
