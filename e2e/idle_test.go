package e2e

import (
	"context"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/coppice/coppice/client"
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

	// By the time that this has slept twice, the others would have.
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
