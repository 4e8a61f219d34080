//go:build upgrade

// Package upgrade has the last release write a data directory, a bucket and a backup, and
// checks that today's programs can use all of it. Run it with `make test-upgrade`.
package upgrade

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/testbed"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

func TestRestartWithSandboxesRunning(t *testing.T) {
	r := startOldRelease(t)
	w := r.populate()
	sandboxes := r.sandboxIDs()

	r.useNewBuild()
	require.NoError(t, r.Restart())

	assert.Equal(t, sandboxes, r.sandboxIDs(), "sessions stay in their sandboxes")
	for name, before := range w.sessions {
		assert.Equal(t, before.GetState(), r.session(name).GetState(), name)
	}
	r.checkOrganisation(w)
	r.checkEvents(w)
	r.checkAddresses(w)
	r.checkSessionsAndTemplates(w)
}

func TestDownAndUp(t *testing.T) {
	r := startOldRelease(t)
	w := r.populate()
	require.NoError(t, r.Down())

	r.useNewBuild()
	require.NoError(t, r.Up())

	r.checkOrganisation(w)
	r.checkEvents(w)
	r.checkAddresses(w)
	r.checkSessionsAndTemplates(w)
}

func TestBackupRestoredOnAnotherHost(t *testing.T) {
	old := startOldRelease(t)
	w := old.populate()
	backup := filepath.Join(t.TempDir(), "backup")
	old.coppice("backup", "create", backup)
	require.NoError(t, old.Down())

	// This host has never had the old runtime build, so its operator must vouch for it.
	r := newRig(t, old.site, w.sessions["running"].GetRuntimeDigest())
	r.useNewBuild()
	require.NoError(t, os.MkdirAll(filepath.Join(r.DataDir, "state"), 0o755))
	testbed.Run(t, "cp", "-a", old.state("snapshotter"), r.state("snapshotter"))
	require.NoError(t, r.UpBy("backup", "restore", backup))

	// The newest audit records had not been archived in the bucket, and no backup has them.
	w.auditHead = ""
	r.checkOrganisation(w)
	r.checkSessionsAndTemplates(w)
}

func TestRecoverFromTheBucketAlone(t *testing.T) {
	r := startOldRelease(t)
	w := r.populate()
	require.NoError(t, r.Down())
	require.NoError(t, os.RemoveAll(r.state("redis")))

	r.useNewBuild()
	require.NoError(t, r.Up())
	assert.Contains(t, r.coppice("storage", "recover"), "recovered 5 sessions; 0 were there")
	assert.Contains(t, r.coppice("storage", "recover"), "recovered 0 sessions")

	for name := range w.sessions {
		assert.Equal(t, v1.SessionState_SESSION_STATE_SUSPENDED, r.session(name).GetState(), name)
	}
	// The bucket holds no policies, and a session whose policy is missing can run nothing.
	r.setPolicy()
	r.checkSessionsAndTemplates(w)
}
