package sandbox_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/coppice/coppice/services/node/internal/fake"
	"github.com/coppice/coppice/services/node/internal/sandbox"
)

func (f *fixture) tick(id string, full bool) error { return f.sb.Tick(f.t.Context(), id, full) }

func TestTickIsPostponed(t *testing.T) {
	for name, prepare := range map[string]func(*fixture){
		"while fenced":           func(f *fixture) { f.sb.Fence() },
		"after the sandbox ends": func(f *fixture) { f.sb.Stop("test") },
		"after a destroy":        func(f *fixture) { require.NoError(f.t, f.sb.Destroy()) },
		"after a suspend's snapshot": func(f *fixture) {
			require.True(f.t, f.sb.ForcePause("test"))
			f.mustCapture("suspend", true)
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			prepare(f)
			assert.ErrorIs(t, f.tick("tick", false), sandbox.ErrTickPostponed)
			assert.False(t, f.snapshot("tick").Exists())
		})
	}
}

func TestTickWaitsAfterAPause(t *testing.T) {
	f, began := newFixture(t), time.Now()
	require.NoError(t, f.pause(1))
	fake.Eventually(t, "a tick", func() bool { return f.tick("tick", false) == nil })
	assert.GreaterOrEqual(t, time.Since(began), time.Second)
}

func TestDestroyDuringATickIsNotAFailure(t *testing.T) {
	f := newFixture(t)
	gate := f.Block(fake.Checkpoint)
	wait := fake.Go(func() error { return f.tick("tick", true) })
	gate.Wait()
	require.NoError(t, f.sb.Destroy())
	assert.ErrorIs(t, wait(), sandbox.ErrTickPostponed)
	assert.False(t, f.snapshot("tick").Exists())
}

func TestOnlyDiskTicksUseTheReserve(t *testing.T) {
	f := newFixture(t)
	f.SetFreeSpace(fake.Reserve - 1)
	requireCode(t, codes.ResourceExhausted, f.tick("full", true))
	assert.NoError(t, f.tick("disk", false))
}

// A scheduler destroys a saved sandbox without a snapshot, so it must know if that rests on a tick.
func TestSavedNamesTheTickThatItDependsOn(t *testing.T) {
	f := newFixture(t)
	require.True(t, f.sb.ForcePause("test"))
	require.NoError(t, f.tick("first", false))
	require.NoError(t, f.tick("second", false))
	assert.True(t, f.sb.Status().GetSaved())
	assert.Equal(t, "first", f.sb.Status().GetSavedByTickId())

	f.mustCapture("suspend", false)
	require.NoError(t, f.tick("third", true))
	assert.True(t, f.sb.Status().GetSaved())
	assert.Empty(t, f.sb.Status().GetSavedByTickId())
}
