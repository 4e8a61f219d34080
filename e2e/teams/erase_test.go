package teams

import (
	"io/fs"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/apikey"
	"github.com/coppice/coppice/internal/database"
)

func (m member) setSecret(name, scope string) {
	m.t.Helper()
	set := m.command("secret", "set", name, "--host", "api.example.com", "--scope", scope)
	set.Stdin = strings.NewReader("a long value")
	output, err := set.CombinedOutput()
	require.NoError(m.t, err, "%s", output)
}

// leftoverData lists the team's keys in Redis and its files in the vault and the bucket, except
// those that are meant to be kept after its deletion.
func (tm *team) leftoverData(db *database.DB) (found []string) {
	kept := regexp.MustCompile(`\}:(organisation|encryption|audit-.*|usage:.*|meter:.*|receipt:.*|txn:.*)$|/storage-local/(audit|sessions)/`)
	found = db.Redis.Keys(tm.ctx, database.OrgKey(tm.name, "*")).Val()
	for _, dir := range []string{theStack.Config.Credentials.StateDir, theStack.Config.Snapshotter.StateDir} {
		_ = filepath.WalkDir(dir+"/", func(path string, entry fs.DirEntry, err error) error {
			if err == nil && !entry.IsDir() && strings.Contains(path, tm.name) {
				found = append(found, path)
			}
			return nil
		})
	}
	return slices.DeleteFunc(found, kept.MatchString)
}

func TestADeletedOrganisationLeavesNothingBehind(t *testing.T) {
	t.Parallel()
	tm := newTeam(t)
	db, err := database.Open(theStack.Config.Redis)
	require.NoError(t, err)
	defer db.Close()
	for _, args := range []string{"project add web", "user add ann", "policy ceiling set @package-registries", "approvals webhook set https://hooks.example.com/"} {
		tm.admin.coppice(strings.Fields(args)...)
	}
	tm.admin.setSecret("TOKEN", "organisation")
	session := tm.admin.coppice("create", "--secret", "TOKEN")
	tm.admin.setSecret("TOKEN", "session:"+session)
	tm.admin.coppice("snapshot", "--wait-stored", session)
	tm.admin.coppice("rm", session)
	before := strings.Join(tm.leftoverData(db), "\n")
	for _, part := range []string{"}:policies", "}:secrets", "}:notes:", "}:credential-key", "vault-local/secrets/", "vault-local/keys/", "storage-local/keys/"} {
		require.Contains(t, before, part)
	}

	tm.operator.coppice("org", "rm", tm.name)
	assert.NotRegexp(t, `\}:(policies|secrets|notes)|vault-local|storage-local/keys`, strings.Join(tm.leftoverData(db), "\n"))
	// Nodes and the garbage collector do the rest.
	tm.eventually(func(c *assert.CollectT) { assert.Empty(c, tm.leftoverData(db)) })
	assert.False(t, db.Redis.HExists(tm.ctx, database.GlobalKey("api-keys"), apikey.ID(tm.admin.secret)).Val())
	assert.Contains(t, tm.operator.fails("org", "create", tm.name), "is or was")
}

func TestAReusedNameInheritsNoSecret(t *testing.T) {
	t.Parallel()
	tm := newTeam(t)
	tm.admin.setSecret("SHARED", "organisation")
	tm.admin.setSecret("OTHERS", "user:other")
	for _, kind := range []string{"user", "project"} {
		tm.admin.coppice(kind, "add", "same")
		tm.admin.setSecret("OF_"+strings.ToUpper(kind), kind+":same")
	}
	tm.admin.coppice("user", "rm", "same")
	assert.NotContains(t, tm.admin.coppice("secret", "ls"), "OF_USER")
	assert.Contains(t, tm.admin.coppice("secret", "ls"), "OF_PROJECT")
	tm.admin.coppice("project", "rm", "same")
	assert.Regexp(t, `^NAME.*\nOTHERS .*\nSHARED .*$`, tm.admin.coppice("secret", "ls"))
	assert.Contains(t, tm.admin.coppice("audit", "--action", "delete_secret"), "OF_PROJECT")
}
