package e2e

import (
	"crypto/rand"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/client"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// crashAndAwaitRecovery kills the sandbox, and returns the event of the session's recovery.
func (s session) crashAndAwaitRecovery() (recovered *v1.Event) {
	s.t.Helper()
	before := s.get()
	s.crash()
	s.eventually(func(c *assert.CollectT) { assert.Greater(c, s.get().GetGeneration(), before.GetGeneration()) })
	assert.NotEqual(s.t, before.GetEpoch(), s.get().GetEpoch())
	events, err := client.Collect(s.WatchEvents(s.ctx, &v1.WatchEventsRequest{Session: s.id}))
	require.NoError(s.t, err)
	require.Equal(s.t, v1.EventType_EVENT_TYPE_RECOVERED.String(), events[len(events)-1].GetType().String())
	return events[len(events)-1]
}

// crashUntilGivenUp kills the sandbox until it is no longer started again.
func (s session) crashUntilGivenUp() {
	s.t.Helper()
	for range 3 {
		s.crashAndAwaitRecovery()
	}
	s.crash()
	s.eventually(func(c *assert.CollectT) { assert.Contains(c, s.get().GetStateReason(), "not started again") })
}

func (r *rig) createWithoutFullTicks() session {
	r.t.Helper()
	return r.createWith(&v1.CreateSessionRequest{SnapshotSchedule: &v1.SnapshotSchedule{FullInterval: durationpb.New(0)}})
}

// runCLI runs a command of the CLI, and returns its exit code and both outputs.
func (r *rig) runCLI(args ...string) (code int, stdout, stderr string) {
	r.t.Helper()
	return outcome(r.t, r.Command(r.ctx, args...))
}

func TestACrashKeepsFilesAndOffersTheCheckpoint(t *testing.T) {
	s := shared(t).createWithoutFullTicks()
	token := s.mark()
	checkpoint := s.snapshot(full)
	s.sh("git init -q work && cd work && git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m kept")

	// The command follows the kill at once, as a user's would.
	s.crash()
	code, stdout, stderr := s.runCLI("exec", s.id, "--", "sh", "-c", "! pgrep python3 && git -C work log --format=%s")
	assert.Equal(t, []any{0, "kept\n"}, []any{code, stdout}, stderr)
	assert.Regexp(t, "^coppice: the sandbox crashed.*processes were lost.*rollback "+s.id+" "+checkpoint+".*\n$", stderr)
	_, _, stderr = s.runCLI("exec", s.id, "--", "true")
	assert.Empty(t, stderr, "only the first call is told")
	s.awaitSandboxes(1)

	s.rollback(checkpoint)
	s.requireMark(token)
}

func TestACrashKeepsWhatEachKindOfCallHasJustWritten(t *testing.T) {
	r, sent := shared(t), filepath.Join(t.TempDir(), "sent")
	require.NoError(t, os.WriteFile(sent, []byte("sent"), 0o600))
	s := r.createBy("--disk-every", "never", "--full-every", "never")
	for _, c := range []struct {
		write func()
		check string
	}{
		{func() { s.cli("cp", sent, s.id+":") }, "grep -q sent sent"},
		{func() {
			s.must(s.Files.RemoveFile(s.ctx, &v1.RemoveFileRequest{Session: s.id, Location: &v1.Location{Path: "sent"}}))
		}, "test ! -e sent"},
		{func() {
			s.start(bash("head -c 20M /dev/zero >busy; touch written; sleep 1000"))
			s.sh("until [ -e written ]; do sleep 0.1; done; mkdir made")
		}, "test -d made"},
	} {
		c.write()
		s.crashAndAwaitRecovery()
		s.sh(c.check)
	}
}

func TestACommandThatFollowsAKillAtOnceRunsInTheNextSandbox(t *testing.T) {
	r := shared(t)
	for _, undo := range []bool{false, true} {
		s := r.createWith(&v1.CreateSessionRequest{Undo: undo})
		for crashes := 1; crashes <= 3; crashes++ {
			s.crash()
			assert.Equal(t, strconv.Itoa(crashes), s.sh("echo >>ran; wc -l <ran"))
		}
	}
}

func TestACrashResumesTheCheckpointIfTheDiskIsUnchanged(t *testing.T) {
	s := shared(t).createWithoutFullTicks()
	token := s.mark()
	checkpoint := s.snapshot(full)
	s.sh("cat mark; ls -lR /usr/share/doc")

	event := s.crashAndAwaitRecovery()
	assert.Equal(t, checkpoint, event.GetSnapshotId(), event.GetMessage())
	assert.False(t, event.GetFilesLost())
	_, _, stderr := s.runCLI("snapshot", s.id)
	assert.Contains(t, stderr, "its processes and /dev/shm have lost the last")
	result, err := s.Run(s.ctx, s.id, bash("true"), client.Streams{})
	require.NoError(t, err)
	assert.Equal(t, event.GetMessage(), result.Loss.GetMessage(), "a call that manages the session leaves it for the next command")
	s.requireMark(token)
}

func TestOnCrashCheckpointTakesFilesBackAndFailsOneCall(t *testing.T) {
	s := shared(t).createBy("--full-every", "never", "--on-crash", "checkpoint")
	assert.Regexp(t, "on crash +checkpoint", s.cli("inspect", s.id))
	assert.Equal(t, v1.CrashPolicy_CRASH_POLICY_CHECKPOINT, s.fork(1)[0].get().GetOnCrash())
	token, began := s.mark(), time.Now()
	checkpoint := s.snapshot(full)
	s.sh("echo later >file")
	newer := s.snapshot(disk)
	s.sh("echo last >file")

	event := s.crashAndAwaitRecovery()
	assert.Equal(t, checkpoint, event.GetSnapshotId())
	assert.True(t, event.GetFilesLost())
	assert.Positive(t, event.GetRewound().AsDuration())
	assert.Less(t, event.GetRewound().AsDuration(), time.Since(began))
	_, err := s.Run(s.ctx, s.id, bash("touch ran"), client.Streams{})
	refused(t, err, codes.DataLoss, "sandbox.*(ended|crashed|killed).*lacks the last")
	assert.True(t, client.FilesLost(err).GetFilesLost())
	s.requireMark(token)
	s.sh("test ! -e file && test ! -e ran")

	kept := s.snapshots()
	wreck := kept[slices.IndexFunc(kept, func(one *v1.Snapshot) bool { return one.GetCause() == v1.SnapshotCause_SNAPSHOT_CAUSE_CRASH })].GetId()
	assert.Contains(t, event.GetMessage(), wreck)
	for snapshot, want := range map[string]string{newer: "later", wreck: "last"} {
		s.rollback(snapshot)
		assert.Equal(t, want, s.sh("cat file"))
	}

	s.cli("update", s.id, "--on-crash", "disk")
	s.snapshot(full)
	s.sh("echo kept >file")
	s.crashAndAwaitRecovery()
	assert.Equal(t, "kept", s.sh("cat file"))
}

func TestEveryKindOfFirstCallFailsOnceAfterFilesWentBack(t *testing.T) {
	local := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(local, "sent"), []byte("text"), 0o600))
	for name, args := range map[string]func(id string) []string{
		"upload":   func(id string) []string { return []string{"cp", filepath.Join(local, "sent"), id + ":sent"} },
		"download": func(id string) []string { return []string{"cp", id + ":/etc/hostname", filepath.Join(local, "got")} },
		"shell":    func(id string) []string { return []string{"shell", id} },
	} {
		t.Run(name, func(t *testing.T) {
			s := shared(t).createBy("--full-every", "never", "--on-crash", "checkpoint")
			s.snapshot(full)
			s.sh("touch lost")
			s.crashAndAwaitRecovery()
			code, _, stderr := s.runCLI(args(s.id)...)
			assert.NotZero(t, code)
			assert.Equal(t, 1, strings.Count(stderr, "Files that were written in that time are lost"), stderr)
			code, _, stderr = s.runCLI(args(s.id)...)
			assert.Equal(t, []any{0, ""}, []any{code, stderr})
		})
	}
}

func TestACrashWhileIdlePausedSaysHowMuchWasLost(t *testing.T) {
	const idle = 3 * time.Second
	s := shared(t).createWithoutFullTicks()
	token, before := s.mark(), time.Now()
	s.snapshot(full)
	s.sh("true")
	s.cli("update", s.id, "--idle-pause", idle.String())
	s.awaitState(paused)
	ran := time.Since(before)
	time.Sleep(2 * time.Second)

	rewound := s.crashAndAwaitRecovery().GetRewound().AsDuration()
	assert.GreaterOrEqual(t, rewound, idle, "it ran on while it was idle")
	assert.Less(t, rewound, ran, "it did not run while it was paused")
	s.requireMark(token)
}

func TestAPauseOfAnIdlePausedSessionOutlastsACrash(t *testing.T) {
	s := shared(t).createBy("--idle-pause", "1s")
	s.awaitState(paused)
	s.pause()
	s.cli("update", s.id, "--idle-pause", "never")
	s.crashAndAwaitRecovery()
	assert.Equal(t, paused, s.get().GetState())
}

func TestACrashedForkKeepsItsOwnFiles(t *testing.T) {
	parent := shared(t).createWithoutFullTicks()
	token := parent.mark()
	child := parent.fork(1)[0]
	child.sh("echo own >file")
	assert.Contains(t, child.crashAndAwaitRecovery().GetMessage(), "processes were lost")
	assert.Equal(t, token+"own", child.sh("! pgrep python3 && cat mark file"))
}

func TestAfterACrashTheStartCommandRunsAgainAndIsAwaited(t *testing.T) {
	r, name := shared(t), "server-"+strings.ToLower(rand.Text())
	dockerfile := filepath.Join(t.TempDir(), "Dockerfile")
	require.NoError(t, os.WriteFile(dockerfile, []byte("FROM template://base\n"), 0o600))
	r.cli("template", "build", name, "--dockerfile", dockerfile, "--start", "sleep 2; touch /dev/shm/up; exec sleep infinity", "--ready", "test -e /dev/shm/up")
	t.Cleanup(func() { r.cli("template", "rm", name) })
	s := r.createBy("--template", name)
	s.sh("echo kept >file")
	s.crash()
	assert.Equal(t, "kept", s.sh("cat /dev/shm/up file"))
}

func TestACrashLoopStopsWithTheReason(t *testing.T) {
	s := shared(t).createWithoutFullTicks()
	s.sh("echo kept >file; sync")
	s.crashUntilGivenUp()
	assert.Regexp(t, "(?i)sandbox.*(ended|crashed|killed).*4 crashes", s.awaitState(failed).GetStateReason())
	refused(t, errorOf(s.Run(s.ctx, s.id, bash("true"), client.Streams{})), codes.FailedPrecondition, "restore")

	s.restore()
	assert.Equal(t, "kept", s.sh("cat file"))
	s.crashAndAwaitRecovery()
}
