package sandbox_test

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/rpc"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	"github.com/coppice/coppice/services/node/internal/fake"
	"github.com/coppice/coppice/services/node/internal/sandbox"
)

// killService kills the node service. The next run starts with adopt.
func (f *fixture) killService() { f.host = f.NewHost() }

func (f *fixture) adopt() []*sandbox.Sandbox {
	f.t.Helper()
	records, err := sandbox.ReadRecords(f.host.Volume)
	require.NoError(f.t, err)
	adopted, err := f.host.Adopt(f.t.Context(), records)
	require.NoError(f.t, err)
	return adopted
}

func (f *fixture) adoptOne() {
	f.t.Helper()
	adopted := f.adopt()
	require.Len(f.t, adopted, 1)
	f.sb = adopted[0]
}

func (f *fixture) editRecord(edit func(*recordv1.Sandbox)) {
	path, record := f.host.Volume.SandboxRecord(f.guest.ID()), &recordv1.Sandbox{}
	data, err := os.ReadFile(path)
	require.NoError(f.t, err)
	require.NoError(f.t, proto.Unmarshal(data, record))
	edit(record)
	data, err = proto.Marshal(record)
	require.NoError(f.t, err)
	require.NoError(f.t, os.WriteFile(path, data, 0o600))
}

func TestAdoptedSandboxKeepsItsIdentityStepAndUsage(t *testing.T) {
	f := newFixture(t)
	require.NoError(t, f.resume(7))
	f.guest.UseCPU(time.Second)
	f.killService()
	f.adoptOne()

	assert.Equal(t, "session", f.sb.Ref().GetSessionId())
	assert.Equal(t, time.Second, f.sb.Reading().GetCpu().AsDuration())
	requireCode(t, codes.Aborted, f.pause(6))
	require.NoError(t, f.write("text"))
	f.awaitEgress(true)
	assert.Equal(t, f.host.Driver.Host.Key, f.mustCapture("a", true).GetCompatibility())

	f.guest.Crash("")
	f.awaitEnd()
}

func TestAdoptionFinishesAnInterruptedPause(t *testing.T) {
	f := newFixture(t)
	freeze, sb := f.Block(fake.Pause), f.sb
	fake.Go(func() error { return sb.Pause(t.Context(), 1, 0) })
	freeze.Wait()
	f.killService()
	f.adoptOne()
	assert.Equal(t, paused, f.sb.State())
	assert.True(t, f.guest.Frozen())
}

func TestAdoptionUndoesAnInterruptedSnapshot(t *testing.T) {
	f := newFixture(t)
	checkpoint, sb, target := f.Block(fake.Checkpoint), f.sb, f.snapshot("a")
	fake.Go(func() error {
		_, err := sb.Capture(t.Context(), target, true)
		return err
	})
	checkpoint.Wait()
	f.killService()
	f.adoptOne()
	assert.True(t, f.guest.Running())
	assert.False(t, target.Exists())
	assert.NotContains(t, f.Resources(), "staging directory")
}

func TestAdoptionInAFleetFencesUntilTheLeaseIsRenewed(t *testing.T) {
	f := newFixture(t)
	f.killService()
	f.host.InFleet = true
	f.adoptOne()
	assert.True(t, rpc.IsNotDelivered(f.write("refused")))
	fake.Eventually(t, "the guest is frozen", f.guest.Frozen)
	assert.False(t, f.guest.Egress().Attached)

	f.sb.Unfence()
	f.awaitCalls()
}

func TestAdoptionOfASandboxThatEndedMeanwhile(t *testing.T) {
	for name, c := range map[string]struct {
		edit        func(*recordv1.Sandbox)
		wantReason  string
		wantDamaged bool
	}{
		"crash":      {func(*recordv1.Sandbox) {}, "while the node service was down", false},
		"no boot id": {func(r *recordv1.Sandbox) { r.BootId = "" }, "while the node service was down", false},
		"reboot":     {func(r *recordv1.Sandbox) { r.BootId = "an earlier boot" }, "lost power", true},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			f.killService()
			f.guest.Crash("")
			f.editRecord(c.edit)
			// The second adoption finds the end already recorded.
			for range 2 {
				f.killService()
				f.adoptOne()
				assert.Equal(t, ended, f.sb.State())
				assert.Contains(t, f.sb.Status().GetReason(), c.wantReason)
				assert.Nil(t, f.sb.Status().GetEndTime())
				assert.Equal(t, []string{"disk"}, f.Resources())
			}
			assert.Equal(t, c.wantDamaged, f.mustCapture("a", false).GetDiskDamaged())
		})
	}
}

func TestAdoptionRemovesUnboundSandboxes(t *testing.T) {
	f := newEmptyFixture(t)
	require.NoError(t, f.launch())
	require.NoError(t, f.sb.WarmUp(t.Context()))
	f.killService()
	assert.Empty(t, f.adopt())
	assert.Empty(t, f.Resources())
}

func TestAdoptionQuarantinesTheDiskOfADamagedRecord(t *testing.T) {
	f := newFixture(t)
	f.killService()
	require.NoError(t, os.WriteFile(f.host.Volume.SandboxRecord(f.guest.ID()), []byte("garbage"), 0o600))
	assert.Empty(t, f.adopt())
	assert.Empty(t, f.Resources())
	assert.DirExists(t, filepath.Join(f.host.Volume.RuntimesDir(), "..", "lost", f.guest.ID(), "disk"))
}

func TestNewerRecordStopsTheServiceAndNotTheSandbox(t *testing.T) {
	f := newFixture(t)
	f.killService()
	f.editRecord(func(r *recordv1.Sandbox) { r.Version++ })
	_, err := sandbox.ReadRecords(f.host.Volume)
	require.ErrorContains(t, err, "upgrade")
	assert.Contains(t, f.Resources(), "disk")
}

func TestStopAllKeepsOnlyTheDisksOfSessions(t *testing.T) {
	f := newFixture(t)
	require.NoError(t, f.launch())
	f.killService()
	records, err := sandbox.ReadRecords(f.host.Volume)
	require.NoError(t, err)
	require.NoError(t, f.host.StopAll(records))
	assert.Equal(t, []string{"disk"}, f.Resources())
	f.adoptOne()
	assert.Contains(t, f.sb.Status().GetReason(), "the node was shut down")
}
