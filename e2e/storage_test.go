package e2e

import (
	"bytes"
	"context"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// objects lists the files in the stack's bucket that have a suffix.
func (r *rig) objects(suffix string) map[string]bool {
	found := map[string]bool{}
	require.NoError(r.t, filepath.WalkDir(r.Config.Snapshotter.StateDir, func(path string, _ fs.DirEntry, err error) error {
		if filepath.Ext(path) == suffix {
			found[path] = true
		}
		if os.IsNotExist(err) {
			return nil
		}
		return err
	}))
	return found
}

// damage corrupts the organisation's objects that store adds, and returns their repair.
func (r *rig) damage(suffix string, store func()) (repair func()) {
	before := r.objects(suffix)
	store()
	intact := map[string][]byte{}
	for path := range r.objects(suffix) {
		if before[path] || strings.Contains(path, "/operator/") {
			continue
		}
		data, err := os.ReadFile(path)
		require.NoError(r.t, err)
		intact[path] = bytes.Clone(data)
		data[len(data)/2] ^= 1
		require.NoError(r.t, os.WriteFile(path, data, 0))
	}
	require.NotEmpty(r.t, intact)
	return func() {
		for path, data := range intact {
			require.NoError(r.t, os.WriteFile(path, data, 0))
		}
	}
}

func TestPromise3ADamagedSnapshotIsRefusedUntilRepaired(t *testing.T) {
	r := exclusive(t)
	for _, suffix := range []string{".pack", ".manifest"} {
		r.run(suffix[1:], func(t *testing.T, r *rig) {
			s := r.create()
			token := s.mark()
			repair := r.damage(suffix, s.suspend)
			s.dropLocalSnapshots()

			refused(t, s.tryRestore(), codes.DataLoss, "damaged|checksum")
			assert.Equal(t, suspended, s.get().GetState())
			s.awaitSandboxes(0)

			repair()
			s.restore()
			s.requireMark(token)

			r.damage(suffix, s.suspend)
			s.dropLocalSnapshots()
			refused(t, s.tryRestore(), codes.DataLoss, "damaged|checksum")
			s.remove()
		})
	}
}

func TestAFailedRollbackLeavesTheSessionRunning(t *testing.T) {
	s := exclusive(t).create()
	token := s.mark()
	var snapshot string
	s.damage(".manifest", func() { snapshot = s.storedSnapshot(full) })
	s.dropLocalSnapshots()
	s.sh("touch since")
	epoch := s.get().GetEpoch()

	refused(t, errorOf(s.Sessions.RollbackSession(s.ctx, s.rollbackRequest(snapshot))), codes.DataLoss, "damaged|checksum")
	assert.Equal(t, running, s.get().GetState())
	assert.Equal(t, epoch, s.get().GetEpoch())
	s.requireMark(token)
	s.sh("test -e since")
	s.awaitSandboxes(1)
}

func TestPromise3ASnapshotSaysHowSafeItIs(t *testing.T) {
	s := exclusive(t).create()
	thaw := s.freeze("snapshotter")
	request := &v1.CreateSnapshotRequest{Session: s.id, Kind: full, WaitStored: true}
	s.snapshot(disk)
	done := make(chan error, 1)
	go func() { done <- errorOf(s.Snapshots.CreateSnapshot(s.ctx, request)) }()
	s.eventually(func(c *assert.CollectT) { assert.Len(c, s.snapshots(), 2) })
	for _, snapshot := range s.snapshots() {
		assert.Equal(t, v1.Durability_DURABILITY_LOCAL, snapshot.GetDurability())
	}
	assert.Empty(t, s.get().GetStoredSnapshotId())
	assert.Empty(t, done, "the call did not wait for storage")

	thaw()
	require.NoError(t, <-done)
	newest := s.snapshots()[0]
	assert.Equal(t, v1.Durability_DURABILITY_STORED, newest.GetDurability())
	assert.Equal(t, newest.GetId(), s.get().GetStoredSnapshotId())
	s.dropLocalSnapshots()
	s.rollback(newest.GetId())
}

// stall begins a call that cannot end while storage is frozen, and gives up on it
// once the session is in state.
func (s session) stall(state v1.SessionState, call func(context.Context) error) {
	ctx, cancel := context.WithCancel(s.ctx)
	done := make(chan error, 1)
	go func() { done <- call(ctx) }()
	s.awaitState(state)
	cancel()
	require.Error(s.t, <-done)
}

func TestAStepAbandonedHalfWayCanBeRepeatedOrDeleted(t *testing.T) {
	r := exclusive(t)
	repeated, restoring, suspending := r.create(), r.create(), r.create()
	token := repeated.mark()
	for _, s := range []session{repeated, restoring} {
		s.suspend()
		s.dropLocalSnapshots()
	}
	thaw := r.freeze("snapshotter")
	for _, s := range []session{repeated, restoring} {
		s.stall(v1.SessionState_SESSION_STATE_RESTORING, func(ctx context.Context) error {
			return errorOf(r.Sessions.RestoreSession(ctx, &v1.RestoreSessionRequest{RequestId: s.id, Session: s.id}))
		})
	}
	suspending.stall(v1.SessionState_SESSION_STATE_SUSPENDING, func(ctx context.Context) error {
		return errorOf(r.Sessions.SuspendSession(ctx, &v1.SuspendSessionRequest{Session: suspending.id}))
	})
	for _, s := range []session{restoring, suspending} {
		s.must(r.Sessions.DeleteSession(r.ctx, &v1.DeleteSessionRequest{Session: s.id}))
	}
	thaw()

	repeated.must(r.Sessions.RestoreSession(r.ctx, &v1.RestoreSessionRequest{RequestId: repeated.id, Session: repeated.id}))
	repeated.requireMark(token)
	assert.Equal(t, []string{repeated.id}, idsOf(r.sessions(nil)))
	r.requireNoOrphans()
}
