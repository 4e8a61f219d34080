package sandbox_test

import (
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/coppice/coppice/internal/rpc"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	"github.com/coppice/coppice/services/node/internal/fake"
)

func TestCrashKeepsOnlyTheDisk(t *testing.T) {
	f := newFixture(t)
	require.NoError(t, f.write("flushed"))
	before := f.mustCapture("before", false)
	f.guest.Crash("kernel\npanic")
	f.awaitEnd()
	assert.Equal(t, "the sandbox crashed (kernel panic)", f.sb.Status().GetReason())
	assert.Len(t, f.host.ReportRequests, 1)
	assert.Equal(t, []string{"disk"}, f.Resources())

	assert.True(t, rpc.IsNotDelivered(f.write("refused")))
	requireCode(t, codes.FailedPrecondition, f.resume(1))
	requireCode(t, codes.FailedPrecondition, f.capture("after", true))
	after := f.mustCapture("after", false)
	assert.Equal(t, "flushed", f.DiskText(f.snapshot("after")))
	assert.Equal(t, before.GetDiskId(), after.GetDiskId())

	require.NoError(t, f.sb.Destroy())
	assert.Empty(t, f.Resources())
}

func TestOutOfMemoryCrashIsNamed(t *testing.T) {
	f := newFixture(t)
	f.guest.RunOutOfMemory()
	f.awaitEnd()
	assert.Contains(t, f.sb.Status().GetReason(), "out of memory")
}

func TestCrashInterruptsASnapshot(t *testing.T) {
	f := newFixture(t)
	checkpoint := f.Block(fake.Checkpoint)
	capture := fake.Go(func() error { return f.capture("a", true) })
	checkpoint.Wait()
	f.guest.Crash("")
	require.ErrorContains(t, capture(), "the sandbox crashed")
	f.awaitEnd()
	assert.False(t, f.snapshot("a").Exists())
	assert.Equal(t, []string{"disk"}, f.Resources())
}

func TestDestroyInterruptsTheOperationInProgress(t *testing.T) {
	for op, call := range map[fake.Op]func(*fixture) error{
		fake.GuestFlush: func(f *fixture) error { return f.capture("a", false) },
		fake.FlushDisk:  func(f *fixture) error { return f.capture("a", false) },
		fake.Checkpoint: func(f *fixture) error { return f.capture("a", true) },
		fake.Pause:      func(f *fixture) error { return f.pause(1) },
		fake.Resume:     func(f *fixture) error { return f.resume(1) },
	} {
		t.Run(string(op), func(t *testing.T) {
			f := newFixture(t)
			gate := f.Block(op)
			result := fake.Go(func() error { return call(f) })
			gate.Wait()
			require.NoError(t, f.sb.Destroy())
			requireCode(t, codes.Aborted, result())
			assert.False(t, f.snapshot("a").Exists())
			assert.Empty(t, f.Resources())
		})
	}
}

func TestFailedDestroyKeepsTheDiskAndCanBeRetried(t *testing.T) {
	f := newFixture(t)
	f.Fail(fake.Destroy, errInjected)
	require.ErrorIs(t, f.sb.Destroy(), errInjected)
	assert.Contains(t, f.Resources(), "disk", "the guest may still be writing to it")
	for range 2 {
		require.NoError(t, f.sb.Destroy())
		assert.Empty(t, f.Resources())
	}
}

// If the service died with such a record on the volume, it would adopt a sandbox with no disk.
func TestConfigureDuringDestroyDoesNotRewriteTheRecord(t *testing.T) {
	f := newFixture(t)
	removal := f.Block(fake.DeleteSubvolume)
	destroy := fake.Go(f.sb.Destroy)
	removal.Wait()
	assert.Error(t, f.sb.Configure(&gatewayv1.Rules{Revision: 2}, nil))
	assert.NoFileExists(t, f.host.Volume.SandboxRecord(f.guest.ID()))
	removal.Release()
	require.NoError(t, destroy())
}

func TestFinalReadingCountsUsageSinceBindOnce(t *testing.T) {
	f := newEmptyFixture(t)
	require.NoError(t, f.launch())
	f.guest.UseCPU(time.Minute)
	assert.Nil(t, f.sb.Reading())
	require.NoError(t, f.bind())
	f.guest.UseCPU(time.Second)
	f.guest.Crash("")
	f.awaitEnd()
	require.NoError(t, f.sb.Destroy())

	var delivered []*nodev1.Reading
	require.Error(t, f.host.FinalReadings.Deliver(10, func([]*nodev1.Reading) error { return errInjected }))
	for range 2 {
		require.NoError(t, f.host.FinalReadings.Deliver(10, func(readings []*nodev1.Reading) error {
			delivered = append(delivered, readings...)
			return nil
		}))
	}
	require.Len(t, delivered, 1)
	assert.Equal(t, time.Second, delivered[0].GetCpu().AsDuration())
	assert.True(t, delivered[0].GetLast())
}

// The race detector and the fake driver do most of the checking here. The calls themselves
// may fail, because they contradict each other.
func TestEveryOperationAtOnce(t *testing.T) {
	for name, end := range map[string]func(*fixture){
		"destroy": func(*fixture) {},
		"crash":   func(f *fixture) { f.guest.Crash("") },
		"stop":    func(f *fixture) { f.sb.Stop("stopped") },
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			var counter atomic.Uint64
			next := func() uint64 { return counter.Add(1) }
			operations := []func(){
				func() { _ = f.pause(next()) },
				func() { _ = f.resume(next()) },
				func() { _ = f.resume(next()) },
				func() { _ = f.write(fmt.Sprint(next())) },
				func() { _ = f.capture(fmt.Sprint(next()), false) },
				func() { _, _, _ = f.sb.CaptureWithFallback(t.Context(), f.snapshot(fmt.Sprint(next()))) },
				func() { _ = f.sb.Configure(&gatewayv1.Rules{Revision: next()}, nil) },
				func() { f.sb.CheckActivity(&nodev1.CheckActivityRequest{BeforeSleep: true, PendingWork: true}) },
				func() { f.sb.Fence(); f.sb.Unfence() },
				func() { f.sb.ForcePause("forced") },
				func() { f.sb.Describe(); f.sb.Reading(); f.sb.ForgetSnapshots(f.snapshot("")) },
			}
			runAll := func(more ...func()) {
				var calls sync.WaitGroup
				for _, operation := range append(more, operations...) {
					calls.Go(operation)
				}
				calls.Wait()
			}
			for range 10 {
				runAll()
				require.NoError(t, f.resume(next()))
				f.awaitCalls()
			}
			destroy := func() { assert.NoError(t, f.sb.Destroy()) }
			runAll(func() { end(f) }, destroy, destroy)
			assert.Empty(t, f.Resources())
		})
	}
}
