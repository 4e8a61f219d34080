package teams

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/apikey"
	"github.com/coppice/coppice/internal/database"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

func init() {
	setupHooks = append(setupHooks, func(options *stack.Options) error {
		options.Settings["credentials.audit_archive_after"] = "2s"
		return nil
	})
}

// awaitAudit waits until `coppice audit` has a line for each pattern, and returns its output.
func (tm *team) awaitAudit(m member, filters []string, patterns ...string) (shown string) {
	tm.t.Helper()
	tm.eventually(func(c *assert.CollectT) {
		output, err := m.command(append([]string{"audit"}, filters...)...).CombinedOutput()
		require.NoError(c, err, "%s", output)
		shown = string(output)
		for _, pattern := range patterns {
			assert.Regexp(c, "(?m)"+pattern, shown)
		}
	})
	return shown
}

func TestAuditSaysWhoDidWhatAndWhy(t *testing.T) {
	t.Parallel()
	const hidden = "hunter2"
	tm := newTeam(t)
	for _, project := range []string{"web", "app"} {
		_, err := tm.admin.Team.SetProject(tm.ctx, &v1.SetProjectRequest{Name: project})
		require.NoError(t, err)
	}
	_, err := tm.admin.Team.SetUser(tm.ctx, &v1.SetUserRequest{Name: "builder"})
	require.NoError(t, err)
	web, app := tm.key(&v1.CreateKeyRequest{Name: "ci", User: "builder", Project: "web"}), tm.key(&v1.CreateKeyRequest{Project: "app"})

	id := web.coppice("create", "--name", "site", "--env", "PASSWORD="+hidden, "--allow", "api.test", "--reason", "ticket é7")
	web.coppice("exec", "--env", "MORE="+hidden, "site", "--", "sh", "-c", "echo "+hidden+" > /tmp/out; getent hosts closed.test || true")
	web.fails("exec", "site", "--", "TOKEN="+hidden+" curl")
	local := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(local, []byte(hidden), 0o600))
	web.coppice("cp", local, "site:/tmp/in")
	tm.viewer.coppice("cp", "site:/tmp/out", local)
	tm.viewer.fails("exec", "site", "--", "reboot")
	app.fails("inspect", "site")
	set := tm.admin.command("secret", "set", "TOKEN", "--host", "api.test", "--reason", "rotation\x1b[2J")
	set.Stdin = strings.NewReader(hidden + "-the-value")
	require.NoError(t, set.Run())
	require.Error(t, errorOf(tm.admin.Keys.RevokeKey(tm.ctx, &v1.RevokeKeyRequest{KeyId: app.secret})))
	tm.admin.coppice("key", "revoke", apikey.ID(app.secret), "--reason", "leaked")
	app.fails("ls")
	app.fails("ls", "--label", "a=flood")
	token, err := web.Keys.CreateSessionToken(tm.ctx, &v1.CreateSessionTokenRequest{Session: id})
	require.NoError(t, err)
	ofSession := []string{
		id + ` +call +succeeded +CreateSession name=site .*host=api.test +by builder \(` + apikey.ID(web.secret) + `\) +reason="ticket é7"`,
		id + ` +command +succeeded +RunProcess program=sh arguments=2 +by builder`,
		id + ` +command +failed +RunProcess program=TOKEN…`,
		id + ` +lookup +deny +closed.test`,
		id + ` +write_file +succeeded +WriteFile path=/tmp`,
		id + ` +read_file +succeeded +ReadFile path=/tmp/out`,
		id + ` +command +refused +RunProcess program=reboot .*its role is viewer`,
		id + ` +call +refused +GetSession +by test \(` + apikey.ID(app.secret),
	}
	others := []string{
		`call +succeeded +CreateKey name=ci user=builder project=web organisation=` + tm.name + ` key=` + apikey.ID(web.secret),
		`set_secret +succeeded +SetSecret +secrets=TOKEN +by test \(` + apikey.ID(tm.admin.secret) + `\) +reason="rotation\\x1b`,
		`call +begun +RevokeKey key_id=` + apikey.ID(app.secret) + `.*reason="leaked"`,
		`call +succeeded +RevokeKey key_id=` + apikey.ID(app.secret),
		`call +refused +ListSessions .*was revoked`,
	}
	all := tm.awaitAudit(tm.admin, nil, slices.Concat(ofSession, others)...)
	assert.Equal(t, 1, strings.Count(all, "SetSecret"))
	assert.Equal(t, 1, strings.Count(all, "was revoked"), "a revoked key must not fill the log")
	raw := tm.admin.coppice("audit", "--json") + tm.operator.coppice("audit", "--json")
	for _, secret := range []string{hidden, app.secret, web.secret, tm.admin.secret, token.GetSecret()} {
		assert.NotContains(t, raw, secret)
	}

	assert.NotRegexp(t, "SetSecret|RevokeKey|CreateKey", tm.awaitAudit(tm.viewer, nil, ofSession...))
	for _, scoped := range []member{web, tm.memberWith(token.GetSecret())} {
		for line := range strings.Lines(tm.awaitAudit(scoped, nil, ofSession...)) {
			assert.Contains(t, line, id)
			assert.NotContains(t, line, "CreateSessionToken")
		}
	}
	assert.Empty(t, tm.key(&v1.CreateKeyRequest{Project: "app"}).coppice("audit"))
	assert.Equal(t, tm.admin.coppice("audit", "--user", "builder"), tm.admin.coppice("audit", "--key", "ci"))
	assert.Len(t, strings.Split(tm.admin.coppice("audit", "--outcome", "refused"), "\n"), 3)

	web.coppice("rm", "site", "--reason", "done")
	tm.awaitAudit(web, []string{"-n", "1"}, `\A.*`+id+` +call +succeeded +DeleteSession .*reason="done"\n\z`)
	tm.awaitAudit(tm.viewer, []string{id}, ofSession...)
}

func TestAuditVerifyFindsAMissingOrReplacedSegment(t *testing.T) {
	t.Parallel()
	tm := newTeam(t)
	segment := func(number int) string {
		return filepath.Join(theStack.DataDir, "state/snapshotter/storage-local/audit", "org-"+tm.name, fmt.Sprintf("%012d", number))
	}
	archived := func(number int) []byte {
		tm.eventually(func(c *assert.CollectT) { assert.FileExists(c, segment(number)) })
		data, err := os.ReadFile(segment(number))
		require.NoError(t, err)
		return data
	}
	first, head := archived(1), tm.admin.coppice("audit", "verify")
	assert.NotContains(t, string(first), "CreateKey")
	tm.admin.coppice("project", "add", "web")
	second := archived(2)
	assert.NotEqual(t, head, tm.admin.coppice("audit", "verify", "--head", head))
	assert.Contains(t, tm.admin.fails("audit", "verify", "--head", tm.operator.coppice("audit", "verify")), "no longer holds the earlier head")
	assert.Contains(t, tm.admin.fails("audit", "verify", "--head", "nonsense"), "the earlier head is malformed")

	oldest, err := client.Collect(tm.admin.ListAuditRecords(tm.ctx, &v1.ListAuditRecordsRequest{PageSize: 2}))
	require.NoError(t, err)
	assert.Equal(t, "OrganisationService/CreateOrganisation", oldest[0].GetApiMethod())
	for i, r := range oldest {
		assert.EqualValues(t, i+1, r.GetSequence())
	}

	require.NoError(t, os.WriteFile(segment(1), second, 0o600))
	assert.Contains(t, tm.admin.fails("audit", "verify"), "segment 1 of the archive is damaged, or was replaced")
	require.NoError(t, os.WriteFile(segment(1), first, 0o600))
	tm.admin.coppice("audit", "verify", "--head", head)
	require.NoError(t, os.Remove(segment(1)))
	assert.Contains(t, tm.admin.fails("audit", "verify"), "segment 1 of the archive is missing")
	assert.Regexp(t, "(?s)gap.*segment 1 of the archive is missing.*SetProject", tm.admin.coppice("audit"))
}

func TestAnAdministrativeChangeFailsIfItCannotBeAudited(t *testing.T) {
	t.Parallel()
	tm := newTeam(t)
	db, err := database.Open(theStack.Config.Redis)
	require.NoError(t, err)
	defer db.Close()
	log := database.OrgKey(tm.name, "audit-log")
	require.NoError(t, db.Redis.HSet(tm.ctx, log, "head", "nonsense").Err())

	requireRefusal(t, errorOf(tm.admin.Team.SetProject(tm.ctx, &v1.SetProjectRequest{Name: "web"})), codes.DataLoss, "audit log's head is damaged")
	secret := &v1.Secret{Name: "TOKEN", Bindings: []*v1.Binding{{Host: "api.test"}}}
	requireRefusal(t, errorOf(tm.admin.Secrets.SetSecret(tm.ctx, &v1.SetSecretRequest{Secret: secret, Value: []byte("a long value")})), codes.DataLoss, "audit log")
	assert.NotContains(t, tm.admin.coppice("project", "ls"), "web")
	assert.NotContains(t, tm.admin.coppice("secret", "ls"), "TOKEN")

	require.NoError(t, db.Redis.Del(tm.ctx, log).Err())
	tm.awaitAudit(tm.admin, nil, "gap.*Redis lost the log", "failed +SetProject", "failed +SetSecret")
}
