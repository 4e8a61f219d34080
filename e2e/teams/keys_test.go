package teams

import (
	"bufio"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/apikey"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

func TestRevokingAKeyEndsItsTokensAndStreams(t *testing.T) {
	t.Parallel()
	tm := newTeam(t)
	tm.admin.coppice("user", "add", "dev@example.com")
	key := tm.memberWith(tm.admin.coppice("key", "create", "laptop", "--user", "dev@example.com"))
	session := key.coppice("create")
	token, brief := tm.memberWith(key.coppice("key", "token", session)), tm.memberWith(tm.admin.coppice("key", "create", "brief", "--ttl", "1ms"))
	assert.Contains(t, brief.fails("ls"), "expired")
	assert.Equal(t, session, token.coppice("ls", "-q"))
	assert.Contains(t, token.fails("update", session, "--allow", "*"), "token for work in one session")
	assert.Contains(t, tm.memberWith(key.coppice("key", "token", session, "--role", "viewer")).fails("exec", session, "--", "true"), "its role is viewer")
	assert.Contains(t, tm.developer.fails("key", "revoke", key.secret), "only an admin")

	var complaint strings.Builder
	attached := token.command("exec", session, "--", "sh", "-c", "echo ready; sleep 600")
	attached.Stderr = &complaint
	output, err := attached.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, attached.Start())
	require.True(t, bufio.NewScanner(output).Scan())
	tm.admin.coppice("user", "rm", "dev@example.com")
	assert.Contains(t, key.fails("ls"), "was revoked")
	assert.Contains(t, token.fails("ls"), "was revoked")
	require.Error(t, attached.Wait())
	assert.Contains(t, complaint.String(), "was revoked")
	assert.Regexp(t, `laptop +developer +dev@example.com .*revoked`, tm.admin.coppice("key", "ls"))

	files, err := filepath.Glob(filepath.Join(theStack.DataDir, "state", "redis", "*", "*.aof"))
	require.NoError(t, err)
	var stored string
	for _, file := range files {
		text, _ := os.ReadFile(file)
		stored += string(text)
	}
	assert.True(t, strings.Contains(stored, apikey.ID(key.secret)))
	assert.False(t, strings.Contains(stored, key.secret) || strings.Contains(stored, token.secret))
	assert.Contains(t, tm.operator.fails("key", "revoke", tm.operator.secret), "no admin's key")
}

func TestARepeatedRequestMakesOneKey(t *testing.T) {
	t.Parallel()
	tm := newTeam(t)
	var secrets []string
	for range 2 {
		created, err := tm.admin.Keys.CreateKey(tm.ctx, &v1.CreateKeyRequest{RequestId: "1", Name: "once"})
		require.NoError(t, err)
		secrets = append(secrets, created.GetSecret())
	}
	assert.Equal(t, secrets[0], secrets[1])
	assert.Equal(t, 1, strings.Count(tm.admin.coppice("key", "ls"), "once"))
	assert.Contains(t, tm.admin.fails("key", "create", "k", "--project", "absent"), `there is no project "absent"`)
}

func TestALoginCodeWorksOnce(t *testing.T) {
	t.Parallel()
	tm := newTeam(t)
	login, err := tm.approver.Keys.CreateLogin(tm.ctx, &v1.CreateLoginRequest{})
	require.NoError(t, err)
	code := tm.memberWith(login.GetCode())
	assert.Contains(t, code.fails("ls"), "is for RedeemLogin")
	redeemed, err := code.Keys.RedeemLogin(tm.ctx, &v1.RedeemLoginRequest{})
	require.NoError(t, err)
	requireRefusal(t, errorOf(code.Keys.RedeemLogin(tm.ctx, &v1.RedeemLoginRequest{})), codes.Unauthenticated, "not known")
	signedIn := tm.memberWith(redeemed.GetSecret())
	assert.Regexp(t, tm.name+` +tok\w+ +test +approver`, signedIn.coppice("whoami"))
	requireRefusal(t, errorOf(signedIn.Keys.CreateLogin(tm.ctx, &v1.CreateLoginRequest{})), codes.PermissionDenied, "never end")
	signedIn.coppice("key", "revoke", redeemed.GetKey().GetId())
	signedIn.fails("whoami")
}

func TestKeysAreLimitedToTheirProjectAndUser(t *testing.T) {
	t.Parallel()
	tm := newTeam(t)
	for _, args := range [][]string{{"project", "add", "web"}, {"user", "add", "first"}, {"user", "add", "second"}} {
		tm.admin.coppice(args...)
	}
	first, second := tm.key(&v1.CreateKeyRequest{User: "first", Project: "web"}), tm.key(&v1.CreateKeyRequest{User: "second"})
	own, other := first.coppice("create"), tm.developer.coppice("create")
	assert.Regexp(t, `(?s)"project": "web".*"user": "first"`, first.coppice("inspect", "--json", own))
	assert.Equal(t, own, first.coppice("ls", "-q"))
	assert.Equal(t, own, second.coppice("ls", "-q", "--project", "web"))
	assert.Contains(t, first.fails("create", "--project", "api"), "limited to the project web")
	assert.Contains(t, first.fails("create", "--for-user", "second"), `only for the user "first"`)
	assert.Contains(t, second.fails("exec", own, "--", "true"), "can only be read")
	assert.Contains(t, second.fails("fork", own), "can only be read")
	second.coppice("exec", other, "--", "true")

	for scope, allowed := range map[string]bool{"organisation": false, "user:second": false, "session:" + other: false, "user:first": true, "project:web": true, "session:" + own: true} {
		set := first.command("secret", "set", "TOKEN", "--host", "api.example.com", "--scope", scope)
		set.Stdin = strings.NewReader("a long value")
		output, err := set.CombinedOutput()
		assert.Equal(t, allowed, err == nil, "%s: %s", scope, output)
	}
	assert.Contains(t, tm.admin.fails("project", "rm", "web"), "still has 1 sessions")
	first.coppice("rm", own)
	events := first.coppice("events")
	assert.Contains(t, events, "deleted")
	assert.NotContains(t, events, other)
	tm.admin.coppice("project", "rm", "web")
	assert.Contains(t, first.fails("ls"), "was revoked")

	assert.Contains(t, tm.operator.fails("org", "rm", tm.name), "still has 1 sessions")
	second.coppice("rm", other)
	tm.operator.coppice("org", "rm", tm.name)
	tm.admin.fails("ls")
	assert.Contains(t, tm.operator.fails("org", "create", tm.name), "is or was")
}

func TestAQuotaHoldsAgainstARace(t *testing.T) {
	t.Parallel()
	tm := newTeam(t)
	tm.operator.coppice("org", "update", tm.name, "--max-awake", "2")
	tm.operator.coppice("org", "update", tm.name, "--max-sessions", "3")
	var created atomic.Int32
	var racers sync.WaitGroup
	for range 8 {
		racers.Go(func() {
			_, err := tm.developer.Sessions.CreateSession(tm.ctx, &v1.CreateSessionRequest{})
			if err == nil {
				created.Add(1)
			} else {
				assert.ErrorContains(t, err, "quota of awake sessions, which is 2")
			}
		})
	}
	racers.Wait()
	require.EqualValues(t, 2, created.Load())
	sessions := strings.Fields(tm.viewer.coppice("ls", "-q"))
	assert.Contains(t, tm.developer.fails("fork", sessions[1]), "quota of awake sessions")
	tm.developer.coppice("suspend", sessions[0])
	tm.admin.coppice("project", "add", "small", "--max-memory", "256MiB")
	assert.Contains(t, tm.developer.fails("create", "--project", "small"), "the project small's quota of memory, which is 256MiB")
	third := tm.developer.coppice("create")
	assert.Contains(t, tm.developer.fails("exec", sessions[0], "--", "true"), "quota of awake sessions")
	assert.Regexp(t, tm.name+` +3/3 +2/2 `, tm.viewer.coppice("org", "ls"))
	tm.developer.coppice("rm", third)
	tm.developer.coppice("exec", sessions[0], "--", "true")
	tm.developer.coppice("rm", sessions[0], sessions[1])
	assert.Regexp(t, tm.name+` +0/3 +0/2 +0 +0B +0B +0 `, tm.viewer.coppice("org", "ls"))
}

func TestARateLimitAffectsOnlyItsOrganisation(t *testing.T) {
	t.Parallel()
	tm := newTeam(t)
	session := tm.developer.coppice("create")
	tm.operator.coppice("org", "update", tm.name, "--calls-per-second", "1", "--creates-per-minute", "2")
	var refusal error
	tm.eventually(func(c *assert.CollectT) {
		refusal = errorOf(tm.viewer.Keys.GetCaller(tm.ctx, &v1.GetCallerRequest{}))
		require.Error(c, refusal)
	})
	requireRefusal(t, refusal, codes.ResourceExhausted, "1 calls a second")
	assert.Less(t, status.Convert(refusal).Details()[0].(*errdetails.RetryInfo).GetRetryDelay().AsDuration(), 2*time.Second)
	tm.operator.coppice("org", "update", tm.name, "--calls-per-second", "0")
	tm.eventually(func(c *assert.CollectT) {
		assert.ErrorContains(c, errorOf(tm.developer.Sessions.ForkSession(tm.ctx, &v1.ForkSessionRequest{Session: session, Count: 3})), "2 new sessions a minute")
	})
}
