package sandbox_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/services/node/internal/fake"
)

func TestFenceFreezesAndDisconnects(t *testing.T) {
	f := newFixture(t)
	f.awaitEgress(true)
	f.sb.Fence()
	assert.True(t, rpc.IsNotDelivered(f.write("refused")))
	fake.Eventually(t, "the guest is frozen", f.guest.Frozen)
	f.awaitEgress(false)
	assert.Equal(t, running, f.sb.State())

	// Each of these would have to flush the guest.
	requireCode(t, codes.Unavailable, f.pause(1))
	requireCode(t, codes.Unavailable, f.capture("a", false))
	requireCode(t, codes.Unavailable, f.capture("a", true))

	f.sb.Unfence()
	f.awaitCalls()
	f.awaitEgress(true)
}

func TestResumeDoesNotThawAFencedSandbox(t *testing.T) {
	f := newFixture(t)
	require.NoError(t, f.pause(1))
	f.sb.Fence()
	require.NoError(t, f.resume(2))
	assert.True(t, f.guest.Frozen())
	assert.True(t, rpc.IsNotDelivered(f.write("refused")))

	f.sb.Unfence()
	f.awaitCalls()
}

func TestFenceDuringAResumeFreezesAgain(t *testing.T) {
	f := newFixture(t)
	require.NoError(t, f.pause(1))
	thaw := f.Block(fake.Resume)
	resume := fake.Go(func() error { return f.resume(2) })
	thaw.Wait()
	f.sb.Fence()
	thaw.Release()
	require.NoError(t, resume())
	assert.True(t, rpc.IsNotDelivered(f.write("refused")))
	fake.Eventually(t, "the guest is frozen", f.guest.Frozen)
}

func TestFullSnapshotDoesNotThawAFencedSandbox(t *testing.T) {
	f := newFixture(t)
	checkpoint := f.Block(fake.Checkpoint)
	capture := fake.Go(func() error { return f.capture("a", true) })
	checkpoint.Wait()
	f.sb.Fence()
	checkpoint.Release()
	require.NoError(t, capture())
	assert.True(t, f.guest.Frozen())
}

// A fence cancels the flush, so the snapshot would lack a write that the guest has acknowledged.
func TestFenceDuringTheFlushFailsTheSnapshot(t *testing.T) {
	forBothKinds(t, func(t *testing.T, full bool) {
		f := newFixture(t)
		require.NoError(t, f.write("acknowledged"))
		flush := f.Block(fake.GuestFlush)
		capture := fake.Go(func() error { return f.capture("a", full) })
		flush.Wait()
		f.sb.Fence()
		requireCode(t, codes.Unavailable, capture())
		assert.False(t, f.snapshot("a").Exists())
	})
}

func TestFenceRetriesAFailedFreeze(t *testing.T) {
	f := newFixture(t)
	f.Fail(fake.Pause, errInjected)
	f.sb.Fence()
	fake.Eventually(t, "the guest is frozen", f.guest.Frozen)
}

func TestGatewayEnforcesTheLeaseInAFleet(t *testing.T) {
	f := newEmptyFixture(t)
	f.host.InFleet = true
	require.NoError(t, f.launch())
	require.NoError(t, f.bind())
	f.awaitEgress(true)
	assert.True(t, f.sb.LeaseExpired())
	assert.NotZero(t, f.guest.Egress().LeaseEnd, "zero would mean no limit")

	const distant = 100_000 * time.Hour
	f.sb.RenewLease(distant)
	assert.False(t, f.sb.LeaseExpired())
	fake.Eventually(t, "the gateway has the lease", func() bool { return f.guest.Egress().LeaseEnd == distant })
}
