package e2e

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/fieldmaskpb"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/e2e/stack"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

func TestAnIdleServerSleepsAndWakesWhenUsed(t *testing.T) {
	s := shared(t).createBy("--disk-every", "1s")
	token := s.mark()
	s.cli("update", s.id, "--idle-pause", "1s")
	assert.Contains(t, s.awaitState(paused).GetStateReason(), "idle")
	s.requireMark(token)

	s.cli("update", s.id, "--idle-suspend", "4s")
	s.awaitState(suspended)
	s.awaitSandboxes(0)
	var mark strings.Builder
	require.NoError(t, s.Download(s.ctx, s.id, "mark", &mark, client.TransferOptions{}))
	assert.Equal(t, token, mark.String())
	s.requireMark(token)
}

func TestWorkAndClientsKeepASessionAwake(t *testing.T) {
	r := shared(t)
	busy, watched, idle := r.create(), r.create(), r.create()
	worker := busy.start(bash("while :; do for ((i = 0; i < 30000; i++)); do :; done; sleep 0.1; done"))
	attached, detach := context.WithCancel(r.ctx)
	defer detach()
	go func() { _, _ = r.Run(attached, watched.id, bash("sleep 1000"), client.Streams{}) }()
	reasons := map[session]string{busy: "CPU work", watched: "an attached client"}
	for s, reason := range reasons {
		r.eventually(func(c *assert.CollectT) { assert.Regexp(c, "kept awake by.*"+reason, r.cli("inspect", s.id)) })
		r.cli("update", s.id, "--idle-pause", "2s")
	}

	// By the time that this session has slept twice, the others would have slept too if they could.
	r.cli("update", idle.id, "--idle-pause", "2s")
	idle.awaitState(paused)
	idle.sh("true")
	idle.awaitState(paused)
	for s := range reasons {
		assert.NotContains(t, r.cli("events", s.id), "paused")
	}

	r.cli("kill", busy.id, worker)
	detach()
	busy.awaitState(paused)
	watched.awaitState(paused)
}

// requireNoSleep gives sessions the time in which an idle one sleeps twice.
func (r *rig) requireNoSleep(idle session, awake map[session]string) {
	for range 2 {
		idle.sh("true")
		idle.awaitState(paused)
	}
	for s, reason := range awake {
		r.eventually(func(c *assert.CollectT) { assert.Regexp(c, "kept awake by.*"+reason, r.cli("inspect", s.id)) })
		assert.NotRegexp(r.t, "paused|suspended", r.cli("events", s.id), reason)
	}
}

func TestPromise7TheDefaultIdleTimesFreezeNoWork(t *testing.T) {
	t.Parallel()
	idleTime := stack.Scaled(3 * time.Second)
	r := private(t, stack.Options{Settings: map[string]any{
		"node.pool_size": 1, "scheduler.default_idle.pause_after": idleTime, "scheduler.default_idle.suspend_after": time.Hour,
	}})
	// A session gets its idle time only once its job has begun. An update that names a
	// time without setting it brings back the default.
	startJob := func(script string, mask ...string) session {
		s := r.createBy("--idle-pause", "never", "--idle-suspend", "1h")
		s.start(bash(script))
		if len(mask) > 0 {
			s.must(s.Sessions.UpdateSession(s.ctx, &v1.UpdateSessionRequest{Session: s.id, UpdateMask: &fieldmaskpb.FieldMask{Paths: mask}}))
		}
		return s
	}
	const byDefault = "idle_policy.pause_after"
	const server = `exec python3 -S -c '
import select, socket
server = socket.create_server(("127.0.0.1", 8000))
while True: select.select([server], [], [], 0.5); %s'`

	sleeper := startJob("sleep 330 && touch done", byDefault)
	sleeper.cli("update", sleeper.id, "--label", "changed=yes")
	fork := sleeper.fork(1)[0]
	logger := startJob(fmt.Sprintf(server, "print(1, flush=True)"), byDefault)
	writer := startJob("while date >>log; do sleep 0.5; done")
	r.cli("update", writer.id, "--idle-pause", idleTime.String())

	idle := startJob("exec python3 -m http.server 8000", byDefault)
	idle.start(&v1.Command{Args: []string{"bash", "-i"}, Terminal: &v1.TerminalSize{}})
	r.requireNoSleep(idle, map[session]string{sleeper: `a timer \("sleep"`, fork: "a timer", logger: "output", writer: "disk writes"})

	// A chosen time freezes timers, in forks too.
	r.cli("update", fork.id, "--idle-pause", "1s")
	fork.awaitState(paused)
	fork.fork(1)[0].awaitState(paused)

	// Once its job is over, a session sleeps.
	sleeper.sh("pkill sleep")
	sleeper.awaitState(paused)
}

func TestDeadlinesSuspendAndDelete(t *testing.T) {
	s := shared(t).create()
	token := s.mark()
	s.cli("update", s.id, "--suspend-at", "in 1s")
	assert.Contains(t, s.awaitState(suspended).GetStateReason(), "deadline")
	s.requireMark(token)

	s.cli("update", s.id, "--delete-at", "in 1s")
	s.awaitSandboxes(0)
	refused(t, errorOf(s.Sessions.GetSession(s.ctx, &v1.GetSessionRequest{Session: s.id})), codes.NotFound, s.id)
}
