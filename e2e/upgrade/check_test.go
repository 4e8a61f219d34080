//go:build upgrade

package upgrade

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	// storedImages matches a directory in the bucket for each session or template that has snapshots there.
	storedImages = "images/org-default/sessions/*"
	storedPacks  = "packs/org-default/*.pack"
)

// checkOrganisation checks what Redis and a backup hold, and the bucket does not.
func (r *rig) checkOrganisation(w *written) {
	r.t.Log("the secret, the policy and the audit log")
	assert.Equal(r.t, "authorised", r.sh("running", `curl -sSf -H "Authorization: Bearer $TOKEN" https://`+siteName))
	_, err := r.Coppice(r.ctx, "exec", "running", "--", "reboot")
	assert.ErrorContains(r.t, err, "no reboots")
	verified, err := r.Audit.VerifyAuditLog(r.ctx, &v1.VerifyAuditLogRequest{EarlierHead: w.auditHead})
	require.NoError(r.t, err)
	assert.Empty(r.t, verified.GetProblems())
}

// checkEvents checks what only Redis holds.
func (r *rig) checkEvents(w *written) {
	for name, before := range w.events {
		now := r.events(name)
		r.assertSame(before, now[:min(len(now), len(before))], "the events of "+name)
	}
}

// checkAddresses checks that the addresses that guests have cached, whose names only Redis holds, still
// lead to the site. They must do so before and after a lookup that gives another.
func (r *rig) checkAddresses(w *written) {
	for name, address := range w.addresses {
		cached := fmt.Sprintf(`curl -sSf -H "Authorization: Bearer $TOKEN" --resolve %s:443:%s https://%[1]s`, siteName, address)
		assert.Equal(r.t, "authorised", r.sh(name, cached), name)
		assert.Regexp(r.t, `^29\.`, r.sh(name, lookUpSite), name)
		assert.Equal(r.t, "authorised", r.sh(name, cached), name)
	}
}

// checkSessionsAndTemplates uses, and at last deletes, all that the bucket holds.
func (r *rig) checkSessionsAndTemplates(w *written) {
	for _, check := range []func(*written){r.checkSessions, r.checkTicks, r.checkHistory, r.checkTemplates, r.checkDeadlines, r.checkDeletion} {
		check(w)
	}
}

// settings is the part of a session that neither an upgrade nor a recovery may change.
func settings(s *v1.Session) *v1.Session {
	return &v1.Session{
		Id: s.GetId(), Name: s.GetName(), Template: s.GetTemplate(), TemplateDigest: s.GetTemplateDigest(), Size: s.GetSize(),
		Env: s.GetEnv(), Labels: s.GetLabels(), Egress: s.GetEgress(), SnapshotSchedule: s.GetSnapshotSchedule(),
		ParentSessionId: s.GetParentSessionId(), ParentSnapshotId: s.GetParentSnapshotId(), CreateTime: s.GetCreateTime(), DeleteTime: s.GetDeleteTime(),
	}
}

func (r *rig) checkSessions(w *written) {
	r.t.Log("sessions have their settings, processes and files")
	for name, before := range w.sessions {
		r.assertSame(settings(before), settings(r.session(name)), name)
		assert.Equal(r.t, w.tokens[name], r.sh(name, readToken), name)
		assert.Equal(r.t, w.files[name], r.sh(name, readFiles), name)
	}
	assert.Equal(r.t, w.sessions["paused"].GetId(), r.coppice("ls", "-q", "--label", "team=web"))

	r.coppice("suspend", "paused")
	assert.Equal(r.t, w.tokens["paused"], r.sh("paused", readToken), "the new build saves and restores old memory")
}

func (r *rig) checkTicks(*written) {
	r.t.Log("automatic snapshots continue")
	since := time.Now()
	r.sh("running", "date >changed")
	r.eventually(func(c *assert.CollectT) {
		assert.True(c, slices.ContainsFunc(r.snapshots("running", v1.SnapshotCause_SNAPSHOT_CAUSE_SCHEDULE), func(s *v1.Snapshot) bool {
			return s.GetCreateTime().AsTime().After(since)
		}))
	})
}

func (r *rig) checkHistory(w *written) {
	r.t.Log("named snapshots can be forked and rolled back to")
	named := r.snapshots("running", v1.SnapshotCause_SNAPSHOT_CAUSE_REQUEST)
	for _, snapshot := range slices.Concat(named, w.namedSnapshots) {
		// Automatic snapshots between them may have been thinned.
		snapshot.ParentSnapshotId = ""
	}
	r.assertSame(w.namedSnapshots, named, "the named snapshots")

	fork := r.coppice("fork", "--at", "second", "running")
	assert.Equal(r.t, w.files["running"], r.sh(fork, readFiles))
	r.coppice("rollback", "running", "first")
	assert.Equal(r.t, w.oldFiles, r.sh("running", readFiles))
	assert.Equal(r.t, w.tokens["running"], r.sh("running", readToken))
}

func (r *rig) checkTemplates(w *written) {
	r.t.Log("templates start sessions, and their names can be changed")
	for name, before := range w.templates {
		r.assertSame(before, r.template(name), name)
		r.assertSame(before, r.template(before.GetDigest()), name+" by its digest")
	}
	listed, err := client.Collect(r.ListTemplates(r.ctx, nil))
	require.NoError(r.t, err)
	listed = slices.DeleteFunc(listed, func(t *v1.Template) bool { return t.GetBuiltIn() || t.GetDeleteTime() != nil })
	r.assertSame([]*v1.Template{w.templates["cold"], w.templates["warm"]}, listed, "the list of templates")

	warm := r.coppice("create", "--template", "warm:v1")
	assert.Equal(r.t, w.tokens["paused"], r.sh(warm, readToken))
	assert.Equal(r.t, w.files["paused"], r.sh(warm, readFiles))

	r.coppice("template", "tag", "cold", "cold:v2")
	cold := r.coppice("create", "--template", "cold:v2")
	assert.Equal(r.t, "started\ntemplate\nno server", r.sh(cold, "cat /tmp/start; echo $FROM; "+readToken+" || echo no server"))
	assert.Equal(r.t, w.files["paused"], r.sh(cold, readFiles))
}

func (r *rig) checkDeadlines(w *written) {
	r.t.Log("deadlines that the old release set are kept")
	r.eventually(func(c *assert.CollectT) {
		_, err := r.Sessions.GetSession(r.ctx, &v1.GetSessionRequest{Session: "expiring"})
		assert.Equal(c, codes.NotFound, status.Code(err), "the session")
		_, err = r.Templates.GetTemplate(r.ctx, &v1.GetTemplateRequest{Template: "expiring"})
		assert.Equal(c, codes.NotFound, status.Code(err), "the template")
		assert.NoDirExists(c, r.Volume("snapshots", w.expiringTemplate))
	})
}

func (r *rig) checkDeletion(w *written) {
	r.t.Log("deleting sessions frees their quota and their storage")
	sessions, err := client.Collect(r.ListSessions(r.ctx, nil))
	require.NoError(r.t, err)
	before := r.packBytes()
	for _, session := range sessions {
		r.coppice("rm", session.GetId())
	}
	found, err := r.Organisations.GetOrganisation(r.ctx, &v1.GetOrganisationRequest{})
	require.NoError(r.t, err)
	r.assertSame(&v1.Resources{Templates: uint64(len(w.templates))}, found.GetOrganisation().GetUsed(), "what counts against quotas")
	r.eventually(func(c *assert.CollectT) {
		assert.Empty(c, r.sandboxIDs())
		var owners []string
		for _, manifest := range r.inBucket(storedImages + "/*.manifest") {
			owners = append(owners, filepath.Dir(manifest))
		}
		assert.Len(c, slices.Compact(owners), len(w.templates), "only the templates are left in the bucket")
		assert.Less(c, r.packBytes(), before-randomBytes)
	})

	r.t.Log("the garbage collector has left the templates whole")
	for _, local := range r.localSnapshots() {
		require.NoError(r.t, os.RemoveAll(local))
	}
	assert.Equal(r.t, w.tokens["paused"], r.coppice("run", "--template", "warm", "--", "bash", "-c", readToken))
	assert.Equal(r.t, w.files["paused"], r.coppice("run", "--template", "cold", "--", "bash", "-c", readFiles))

	r.coppice("template", "rm", "warm", "cold")
	_, err = r.Coppice(r.ctx, "create", "--template", "warm:v1")
	assert.ErrorContains(r.t, err, "there is no template")
}

// localSnapshots lists the node's copies of sessions' and templates' snapshots.
func (r *rig) localSnapshots() []string {
	paths, err := filepath.Glob(r.Volume("snapshots", "*"))
	require.NoError(r.t, err)
	return paths
}

func (r *rig) packBytes() (total int64) {
	for _, pack := range r.inBucket(storedPacks) {
		// A collection may have just removed it.
		if info, err := os.Stat(pack); err == nil {
			total += info.Size()
		}
	}
	return total
}
