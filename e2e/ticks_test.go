package e2e

import (
	"crypto/sha256"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/e2e/stack"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// createBy runs `coppice create`.
func (r *rig) createBy(flags ...string) session {
	r.t.Helper()
	return r.own(r.cli(append([]string{"create"}, flags...)...))
}

func (s session) ticks(kind v1.SnapshotKind) []*v1.Snapshot {
	s.t.Helper()
	return slices.DeleteFunc(s.history(), func(one *v1.Snapshot) bool { return !isTick(one) || one.GetKind() != kind })
}

// awaitTick waits for a tick that is taken from now on.
func (s session) awaitTick(kind v1.SnapshotKind) {
	s.t.Helper()
	s.awaitTickAfter(kind, time.Now())
}

func (s session) awaitTickAfter(kind v1.SnapshotKind, since time.Time) (tick *v1.Snapshot) {
	s.t.Helper()
	s.eventually(func(c *assert.CollectT) {
		ticks := s.ticks(kind)
		require.NotEmpty(c, ticks)
		tick = ticks[0]
		assert.True(c, tick.GetCreateTime().AsTime().After(since))
	})
	return tick
}

// awaitInTick waits until the newest snapshot has that in its `file`.
func (s session) awaitInTick(content string) {
	s.t.Helper()
	s.eventually(func(c *assert.CollectT) {
		history := s.history()
		require.NotEmpty(c, history)
		var got strings.Builder
		require.NoError(c, s.Download(s.ctx, s.id, "file", &got, client.TransferOptions{Snapshot: history[0].GetId()}))
		assert.Equal(c, content, got.String())
	})
}

func TestTicksTakeWhatHasChangedAndNothingElse(t *testing.T) {
	r := shared(t)
	s, witness := r.createBy("--disk-every", "1s", "--full-every", "never"), r.createBy("--disk-every", "1s", "--full-every", "never")
	witness.start(bash("while sleep 0.1; do date +%N >file; done"))
	s.sh("printf one >file")
	s.awaitInTick("one")
	witness.awaitTick(disk)
	witness.awaitTick(disk)

	count := len(s.history())
	for range 3 {
		s.sh("cat file; ls -R /usr/lib")
		witness.awaitTick(disk)
	}
	assert.Len(t, s.history(), count)
	s.sh("printf two >file")
	s.awaitInTick("two")
	s.cli("snapshots", "rm", s.id, s.history()[0].GetId())
	s.awaitInTick("two")
}

func TestWorkFromJustBeforeAPauseIsTakenOnceAndStored(t *testing.T) {
	s := shared(t).createBy("--disk-every", "never", "--full-every", "never")
	token := s.mark()
	s.pause()
	s.cli("update", s.id, "--full-every", "1s", "--pause-budget", "100%", "--upload-every", "1s")
	tick := s.awaitTickAfter(full, time.Time{})
	s.eventually(func(c *assert.CollectT) { assert.Equal(c, tick.GetId(), s.get().GetStoredSnapshotId()) })
	time.Sleep(stack.Scaled(3 * time.Second))
	assert.Len(t, s.history(), 1)

	t.Log("a crash loses none of it, and does not end the pause")
	assert.Equal(t, tick.GetId(), s.crashAndAwaitRecovery().GetSnapshotId())
	assert.Equal(t, paused, s.get().GetState())
	s.requireMark(token)
	s.awaitTick(full)
}

func TestCommandsAndConnectionsDoNotNoticeTicks(t *testing.T) {
	s := shared(t).createBy("--disk-every", "1s", "--full-every", "1s", "--pause-budget", "100%")
	ask := s.startEchoServer()
	s.start(&v1.Command{Args: []string{"python3", "-S", "-c", `
import socket, time
server = socket.create_server(("127.0.0.1", 7001))
near = socket.create_connection(("127.0.0.1", 7001))
far = server.accept()[0]
while near.send(b"x") and far.recv(1) == b"x":
    time.sleep(0.01)
`}})
	epoch := s.get().GetEpoch()
	for i := range 3 {
		s.awaitTick(full)
		ask(fmt.Sprint("after tick ", i))
	}
	s.sh("pgrep python3")
	assert.Equal(t, epoch, s.get().GetEpoch())
}

func TestSlowFullTicksComeLessOftenAndInspectSaysSo(t *testing.T) {
	s := shared(t).createBy("--full-every", "never", "--pause-budget", "0.1%")
	s.mark()
	s.cli("update", s.id, "--full-every", "1s")
	pause := s.awaitTickAfter(full, time.Time{}).GetPause().AsDuration()
	assert.Contains(t, s.cli("inspect", s.id), "rather than every 1s, to stay within the pause budget")
	live, err := s.Sessions.GetSession(s.ctx, &v1.GetSessionRequest{Session: s.id, Live: true})
	require.NoError(t, err)
	assert.InEpsilon(t, 1000*pause, live.GetSession().GetActivity().GetFullInterval().AsDuration(), 0.001)
}

func TestRollbackAndForkReachATime(t *testing.T) {
	s := shared(t).createBy("--disk-every", "1s", "--full-every", "never")
	s.mark()
	s.sh("printf then >file")
	s.awaitInTick("then")
	then := time.Now().Format(time.RFC3339Nano)
	s.sh("printf since >file")
	s.awaitInTick("since")

	assert.Equal(t, "then", s.own(s.cli("fork", "--at", then, s.id)).sh("cat file"))
	code, _, stderr := outcome(t, s.Command(s.ctx, "rollback", s.id, "--to", then))
	require.Zero(t, code, stderr)
	assert.Contains(t, stderr, "processes are gone")
	assert.Equal(t, "then", s.sh("! pgrep python3 && cat file"))

	code, _, stderr = outcome(t, s.Command(s.ctx, "rollback", s.id, "--to", "10m ago"))
	assert.Equal(t, 1, code)
	assert.Contains(t, stderr, "its oldest is")
}

// Each file is synced before the next is begun, so a snapshot must have all but its last.
func TestADiskSnapshotOfABusyWriterKeepsItsOrder(t *testing.T) {
	s := shared(t).createBy("--disk-every", "never", "--full-every", "never")
	s.start(&v1.Command{Args: []string{"python3", "-S", "-c", `
import itertools, os
log = os.open("log", os.O_CREAT | os.O_RDWR)
for n in itertools.count():
    os.pwrite(log, b"%4095d\n" % n, n * 7919 % 4096 * 4096)
    os.fdatasync(log)
`}})
	s.awaitScript("test $(tr -d '\\0' <log | wc -l) -gt 100")
	var snapshots []string
	for range 8 {
		snapshots = append(snapshots, s.snapshot(disk))
	}
	s.sh("pkill python3")
	for _, snapshot := range snapshots {
		var log strings.Builder
		require.NoError(t, s.Download(s.ctx, s.id, "log", &log, client.TransferOptions{Snapshot: snapshot}))
		var numbers []int
		for field := range strings.FieldsSeq(strings.ReplaceAll(log.String(), "\x00", " ")) {
			var n int
			s.must(fmt.Sscan(field, &n))
			numbers = append(numbers, n)
		}
		assert.Equal(t, len(numbers)-1, slices.Max(numbers)-slices.Min(numbers), "a write is there without one that was synced before it")
	}
}

func TestTheNodeKeepsOneCopyOfASessionsStoredSnapshots(t *testing.T) {
	s := shared(t).createBy("--disk-every", "never", "--full-every", "never")
	token := s.mark()
	older := s.storedSnapshot(full)
	// This saves waiting until it has not been used for a while.
	require.NoError(t, os.Chtimes(s.Volume("copies", s.id+"."+older), time.Time{}, time.Now().Add(-time.Hour)))
	s.sh("rm mark")
	newer := s.storedSnapshot(full)
	s.eventually(func(c *assert.CollectT) { assert.NoDirExists(c, s.Volume("snapshots", s.id, older)) })
	assert.DirExists(t, s.Volume("snapshots", s.id, newer))
	s.rollback(older)
	s.requireMark(token)
}

// These are more streams than the guest has full-sized buffers for.
func TestManyBusyStreamsLoseNothingToSnapshots(t *testing.T) {
	const streams, size = 14, 24 << 20
	s := shared(t).create()
	want := s.sh(fmt.Sprintf("head -c %d /dev/urandom >data; sha256sum <data", size))
	var reading errgroup.Group
	var begun sync.WaitGroup
	for range streams {
		begun.Add(1)
		reading.Go(func() error {
			digest, begin := sha256.New(), sync.OnceFunc(begun.Done)
			defer begin()
			// Each holds its buffer until all have one.
			_, err := s.Run(s.ctx, s.id, bash("head -c 7M data; until [ -e go ]; do sleep 0.1; done; tail -c +7340033 data"),
				client.Streams{Stdout: digest, OnProcess: func(*v1.Process) { begin() }})
			assert.Equal(t, want, fmt.Sprintf("%x  -", digest.Sum(nil)))
			return err
		})
	}
	begun.Wait()
	s.sh("touch go")
	for range 3 {
		s.snapshot(full)
	}
	require.NoError(t, reading.Wait())
}
