package server

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/services/node/internal/fake"
)

func TestConcurrentStartsOfOneGenerationShareASandbox(t *testing.T) {
	n := newNode(t)
	var calls sync.WaitGroup
	for range 8 {
		calls.Go(func() { assert.NoError(t, n.start(ref("a", 1))) })
	}
	calls.Wait()
	assert.Equal(t, 1, n.Started())
}

func TestStartFinishesAfterItsCallerLeaves(t *testing.T) {
	n := newNode(t)
	ctx, cancel := context.WithCancel(t.Context())
	launch := n.Block(fake.Start)
	first := fake.Go(func() error {
		_, err := n.server.StartSandbox(ctx, startRequest(ref("a", 1)))
		return err
	})
	launch.Wait()
	cancel()
	launch.Release()
	require.NoError(t, first())
	assert.NoError(t, n.write(ref("a", 1), "text"))
}

func TestFailedStartFreesItsGeneration(t *testing.T) {
	n := newNode(t)
	n.Fail(fake.GuestBind, errInjected)
	require.ErrorContains(t, n.start(ref("a", 1)), "injected failure")
	assert.Empty(t, n.Resources())
	assert.Zero(t, n.server.Registry.Allocated().GetMemoryBytes())
	assert.NoError(t, n.start(ref("a", 1)))
}

func TestNextGenerationStartsOnlyOnceTheLastHasStopped(t *testing.T) {
	n := newNode(t)
	launch := n.Block(fake.Start)
	first := fake.Go(func() error { return n.start(ref("a", 1)) })
	launch.Wait()
	requireCode(t, codes.Unavailable, n.start(ref("a", 2)))
	launch.Release()
	require.NoError(t, first())
	requireCode(t, codes.Unavailable, n.start(ref("a", 2)))

	require.NoError(t, n.pause(ref("a", 1), 1))
	require.NoError(t, n.start(ref("a", 2)))
}

func TestNextGenerationCannotStartDuringAResume(t *testing.T) {
	n := newNode(t)
	require.NoError(t, n.start(ref("a", 1)))
	require.NoError(t, n.pause(ref("a", 1), 1))
	thaw := n.Block(fake.Resume)
	resume := fake.Go(func() error { return n.resume(ref("a", 1), 2) })
	thaw.Wait()
	err := n.start(ref("a", 2))
	thaw.Release()
	require.NoError(t, resume())
	requireCode(t, codes.Unavailable, err)
}

func TestReplacedGenerationRunsAgainOnlyIfItsSuccessorIsDestroyed(t *testing.T) {
	n := newNode(t)
	old, replacement := ref("a", 1), ref("a", 3)
	require.NoError(t, n.start(old))
	require.NoError(t, n.pause(old, 1))
	require.NoError(t, n.start(replacement))

	requireCode(t, codes.Aborted, n.resume(old, 2))
	assert.True(t, rpc.IsNotDelivered(n.write(old, "refused")))
	requireCode(t, codes.Aborted, n.start(ref("a", 2)))

	// This is how a failed rollback is undone.
	require.NoError(t, n.destroy(replacement))
	require.NoError(t, n.resume(old, 2))
	assert.NoError(t, n.write(old, "accepted"))
}

func TestDestroyedGenerationNeverStartsAgain(t *testing.T) {
	n := newNode(t)
	require.NoError(t, n.destroy(ref("a", 2)), "a destroy can overtake its start")
	requireCode(t, codes.Aborted, n.start(ref("a", 1)))
	requireCode(t, codes.Aborted, n.start(ref("a", 2)))
	assert.NoError(t, n.start(ref("a", 3)))
}

func TestDestroyCancelsAStart(t *testing.T) {
	for _, op := range []fake.Op{fake.Start, fake.GuestBind} {
		t.Run(string(op), func(t *testing.T) {
			n := newNode(t)
			gate := n.Block(op)
			start := fake.Go(func() error { return n.start(ref("a", 1)) })
			gate.Wait()
			require.NoError(t, n.destroy(ref("a", 1)))
			assert.Empty(t, n.Resources())
			require.Error(t, start())
			requireCode(t, codes.Aborted, n.start(ref("a", 1)))
		})
	}
}

func TestFailedDestroyStillBlocksTheNextGeneration(t *testing.T) {
	n := newNode(t)
	require.NoError(t, n.start(ref("a", 1)))
	n.Fail(fake.Destroy, errInjected)
	require.Error(t, n.destroy(ref("a", 1)))
	requireCode(t, codes.Unavailable, n.start(ref("a", 2)))
	require.NoError(t, n.destroy(ref("a", 1)))
	assert.NoError(t, n.start(ref("a", 2)))
}

func TestGenerationsAndStepsSurviveARestart(t *testing.T) {
	n := newNode(t)
	require.NoError(t, n.start(ref("a", 2)))
	require.NoError(t, n.resume(ref("a", 2), 5))
	n.restart(false)

	require.NoError(t, n.start(ref("a", 2)))
	assert.Equal(t, 1, n.Started())
	requireCode(t, codes.Aborted, n.start(ref("a", 1)))
	requireCode(t, codes.Unavailable, n.start(ref("a", 3)))
	requireCode(t, codes.Aborted, n.pause(ref("a", 2), 4))
	assert.NoError(t, n.write(ref("a", 2), "text"))
}

// The fake machine fails the test if two sandboxes of the session ever run at once.
func TestCompetingSchedulersNeverRunTwoGenerations(t *testing.T) {
	const schedulers, rounds = 4, 6
	n := newNode(t)
	var generations, steps atomic.Uint64
	var calls sync.WaitGroup
	for range schedulers {
		calls.Go(func() {
			for range rounds {
				generation := generations.Add(1)
				// Most of these calls are refused, because they contradict the other schedulers'.
				_ = n.pause(ref("a", generation-1), steps.Add(1))
				calls.Go(func() { _ = n.resume(ref("a", generation-1), steps.Add(1)) })
				_ = n.start(ref("a", generation))
				assert.NoError(t, n.destroy(ref("a", generation-1)))
			}
		})
	}
	calls.Wait()
	require.NoError(t, n.destroy(ref("a", generations.Load())))
	assert.Positive(t, n.Started())
	assert.Empty(t, n.Resources())
}

func TestConcurrentStartsStayWithinCapacity(t *testing.T) {
	n := newNode(t)
	var calls sync.WaitGroup
	for i := range 3 * maxSessions {
		calls.Go(func() {
			assert.Contains(t, []codes.Code{codes.OK, codes.ResourceExhausted}, status.Code(n.start(ref(fmt.Sprint(i), 1))))
		})
	}
	calls.Wait()
	all := n.server.Registry.All()
	require.Len(t, all, maxSessions)

	// A full node accepts a replacement of the same size, but not a larger one.
	session := all[0].Ref().GetSessionId()
	require.NoError(t, n.pause(ref(session, 1), 1))
	larger := startRequest(ref(session, 2))
	larger.Size.MemoryBytes++
	requireCode(t, codes.ResourceExhausted, n.startWith(larger))
	require.NoError(t, n.start(ref(session, 2)))

	require.NoError(t, n.destroy(all[1].Ref()))
	assert.NoError(t, n.start(ref("new", 1)))
}
