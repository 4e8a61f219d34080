package e2e

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/coppice/coppice/client"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// untilGo is a script that ends with code 7 once /tmp/go exists.
const untilGo = "echo before; until test -e /tmp/go; do sleep 0.1; done; echo after; exit 7"

// downAndUp takes the stack down, calls between, and brings the stack up on the same address.
func (r *rig) downAndUp(between func()) {
	r.t.Helper()
	access, err := client.StackConfig(r.DataDir)
	require.NoError(r.t, err)
	require.NoError(r.t, r.Down())
	flags := r.Flags
	defer func() {
		r.Flags = slices.Concat(flags, []string{"--listen", access.Addr})
		require.NoError(r.t, r.Up())
		r.Flags = flags
	}()
	between()
}

func TestStreamsCarryOnAcrossDownAndUp(t *testing.T) {
	r := exclusive(t)
	// The rig's own client is replaced by Up.
	access, err := client.StackConfig(r.DataDir)
	require.NoError(t, err)
	lasting, err := client.New(access)
	require.NoError(t, err)
	defer lasting.Close()

	busy, pausedOne, copied := r.create(), r.create(), r.create()
	command := r.startCLI("exec", busy.id, "--", "sh", "-c", untilGo)
	pausedCommand := r.startCLI("exec", pausedOne.id, "--", "sh", "-c", untilGo)
	r.awaitText(&command.stdout, "before")
	r.awaitText(&pausedCommand.stdout, "before")
	pausedOne.pause()

	sum := copied.sh("head -c 32M /dev/urandom >big; sha256sum <big")
	copied.dialEcho()
	conn, err := lasting.Dial(r.ctx, copied.id, echoPort)
	require.NoError(t, err)
	defer conn.Close()
	from, to := io.Pipe()
	go func() { to.CloseWithError(lasting.Download(r.ctx, copied.id, "big", to, client.TransferOptions{})) }()
	hash := sha256.New()
	_, err = io.CopyN(hash, from, 1<<20)
	require.NoError(t, err)

	r.downAndUp(func() { r.awaitText(&command.stderr, "waiting for `coppice up`") })
	// Nothing but the command's own stream wakes its session.
	busy.awaitState(running)
	busy.sh("touch /tmp/go")
	assert.Equal(t, 7, command.exitCode(), command.stderr.String())
	assert.Equal(t, "before\nafter\n", command.stdout.String())

	_, err = io.Copy(hash, from)
	require.NoError(t, err)
	assert.Equal(t, sum, fmt.Sprintf("%x  -", hash.Sum(nil)))
	requireEcho(t, conn)

	r.awaitText(&pausedCommand.stderr, "waiting for `coppice restore "+pausedOne.id)
	assert.Equal(t, suspended.String(), pausedOne.get().GetState().String())
	pausedOne.sh("touch /tmp/go")
	assert.Equal(t, 7, pausedCommand.exitCode(), pausedCommand.stderr.String())
}

func TestAWaitForAPausedSessionIsReported(t *testing.T) {
	s := shared(t).create()
	command := s.startCLI("exec", s.id, "--", "sh", "-c", untilGo)
	s.awaitText(&command.stdout, "before")
	s.dialEcho()
	var notices transcript
	conn, err := s.Dial(client.OnWait(s.ctx, func(wait client.Wait) { fmt.Fprintln(&notices, wait) }), s.id, echoPort)
	require.NoError(t, err)
	defer conn.Close()

	_, err = s.Run(client.WithSleepLimit(s.ctx, 0), s.id, bash(untilGo), client.Streams{OnProcess: func(*v1.Process) { s.pause() }})
	refused(t, err, codes.FailedPrecondition, "is paused.*go on when it is woken")
	s.awaitText(&command.stderr, "is paused; waiting for `coppice resume "+s.id)
	s.awaitText(&notices, "is paused")

	s.sh("touch /tmp/go")
	assert.Equal(t, 7, command.exitCode())
	assert.Equal(t, "before\nafter\n", command.stdout.String())
	requireEcho(t, conn)
}

func TestAbandonedTransfersAreFreed(t *testing.T) {
	s := shared(t).create()
	s.sh("head -c 16M /dev/zero >big")
	full := errors.New("the local disk is full")
	for range 3 {
		require.ErrorIs(t, s.Download(s.ctx, s.id, "big", writerFunc(func([]byte) (int, error) { return 0, full }), client.TransferOptions{}), full)
	}
	s.awaitScript("! sudo ls -l /proc/1/fd | grep /big")
}
