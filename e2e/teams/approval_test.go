package teams

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/internal/database"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

func TestAHeldRequestIsSentOnceAndOnlyAsApproved(t *testing.T) {
	t.Parallel()
	tm := newTeam(t)
	url, received := tm.sink()
	require.NoError(t, errorOf(tm.admin.Secrets.SetSecret(tm.ctx, &v1.SetSecretRequest{Value: []byte("the real value"), Secret: &v1.Secret{
		Name: "KEY", Bindings: []*v1.Binding{{Host: toolsHost, Position: &v1.Binding_Header{Header: "X-Key"}}},
	}})))
	session := tm.developer.coppice("create", "--policy", "@ask-before-write", "--secret", "KEY")
	post := func(session, body string) func() string {
		return tm.developer.shell(session, `curl -sS -w ' %{http_code}' -H "X-Key: $KEY" -H 'X-Note: private' -d "`+body+`" '`+url+`?page=private'`)
	}
	const taken = "taken\n 200"

	first := post(session, "one $KEY")
	approval := tm.pending(1)[0]
	shown := protojson.Format(approval)
	requireContainsAll(t, shown, "POST "+url, "one [secret]", "X-Key, X-Note", "page")
	assert.NotRegexp(t, "private|coppice_|real value", shown)
	assert.Empty(t, received.all())
	tm.awaitAuditRecords(v1.AuditAction_AUDIT_ACTION_REQUEST, "ASK ask-before-write")
	tm.approve(approval.GetId())
	assert.Equal(t, taken, first())
	requireRefusal(t, errorOf(tm.approver.Approvals.Approve(tm.ctx, &v1.ApproveRequest{Id: approval.GetId()})), codes.FailedPrecondition, "already approved")

	// Repeating the request needs a new approval. The session is suspended before the answer comes.
	giveUp := func(body string) string {
		waiting := tm.developer.shell(session, `curl -sS -H "X-Key: $KEY" -H 'X-Note: private' -d "`+body+`" '`+url+`?page=private' & echo $! >/tmp/pid; wait`)
		id := tm.pending(1)[0].GetId()
		tm.developer.shell(session, `until [ -s /tmp/pid ]; do sleep 0.01; done; kill $(cat /tmp/pid); rm /tmp/pid`)()
		waiting()
		return id
	}
	again := giveUp("one $KEY")
	tm.developer.coppice("suspend", session)
	tm.approve(again)
	fork := tm.developer.coppice("fork", session)
	inFork, changed := post(fork, "one $KEY"), post(session, "two")
	others := tm.pending(2)
	require.Len(t, received.all(), 1)
	assert.Equal(t, taken, post(session, "one $KEY")(), "the retry")
	for _, other := range others {
		require.NoError(t, errorOf(tm.approver.Approvals.Deny(tm.ctx, &v1.DenyRequest{Id: other.GetId(), Reason: "not today"})))
	}
	assert.Regexp(t, `approval-denied.*not today\n 403`, inFork())
	assert.Regexp(t, `approval-denied.*not today\n 403`, changed())

	// A denial reaches a retry too.
	tm.approver.coppice("approvals", "deny", giveUp("three"), "--reason", "too late")
	assert.Contains(t, post(session, "three")(), "too late")

	// An approval for the session also allows the requests that are waiting, but not a fork's.
	fourth, fifth := post(session, "four"), post(session, "five")
	sessionWide := tm.pending(2)[0].GetId()
	tm.approver.coppice("approvals", "approve", "--session", sessionWide)
	assert.Equal(t, []string{taken, taken, taken}, []string{fourth(), fifth(), post(session, "six")()})
	tm.admin.coppice("approvals", "timeout", "1s")
	inFork = post(tm.developer.coppice("fork", session), "seven")
	tm.approver.coppice("approvals", "deny", sessionWide)
	assert.Regexp(t, `approval-expired.*nobody answered.*\n 408`, post(session, "eight")())
	assert.Contains(t, inFork(), "approval-expired")
	assert.Len(t, received.all(), 5)
	tm.awaitAuditRecords(v1.AuditAction_AUDIT_ACTION_APPROVAL, "DENY approval-denied test too late", "DENY approval-expired nobody answered in time; to ask again, repeat the request")
}

func TestIdenticalRequestsNeedSeparateApprovalsUpToALimit(t *testing.T) {
	t.Parallel()
	tm := newTeam(t)
	url, received := tm.sink()
	session := tm.developer.coppice("create", "--policy", "@ask-before-write", "--allow", toolsHost)
	tm.developer.coppice("exec", "-d", session, "--", "curl", "-Z", "-d", "same", url, url)
	first := tm.pending(1)[0].GetId()
	tm.approve(first)
	assert.NotEqual(t, first, tm.pending(1)[0].GetId())
	tm.eventually(func(c *assert.CollectT) { assert.Equal(c, []string{"POST same"}, received.all()) })

	tm.developer.coppice("exec", "-d", session, "--", "curl", "-Z", "-d", "many", url+"?n=[1-15]")
	tm.pending(16)
	assert.Contains(t, tm.developer.shell(session, "curl -sS -d more "+url)(), "approval-limit")

	// A waiting request ends when a policy denies it, and approvals expire when their session is deleted.
	tm.admin.coppice("policy", "ceiling", "set", "@read-only")
	tm.developer.shell(session, "while pgrep -x curl; do sleep 0.02; done")()
	tm.developer.coppice("rm", session)
	tm.pending(0)
	assert.Len(t, received.all(), 1)
}

func TestAKeyThatWorkedInASessionCannotApprove(t *testing.T) {
	t.Parallel()
	tm, stranger := newTeam(t), newTeam(t)
	admin := func() member { return tm.key(&v1.CreateKeyRequest{Role: v1.Role_ROLE_ADMIN}) }
	creator, forker, runner, writer, tokenOwner, requester := admin(), admin(), admin(), admin(), admin(), admin()
	session := forker.coppice("fork", creator.coppice("create"))
	runner.shell(session, "true")()
	require.NoError(t, writer.Upload(tm.ctx, session, "a", strings.NewReader("a"), client.TransferOptions{}))
	tm.memberWith(tokenOwner.coppice("key", "token", session)).shell(session, "true")()
	tm.setCeiling(`
command_decision := {"verdict": "ask", "rule": "commands"}
lifecycle_decision := {"verdict": "ask"} if { input.operation == "create" } else := {"verdict": "allow"}`)

	command := requester.background("exec", "--env", "NAME=private", session, "--", "echo", "ran")
	approval := tm.pending(1)[0]
	tm.awaitStderr(command, "waiting for approval to run echo ran (rule: commands); an approver can run `coppice approvals approve "+approval.GetId())
	assert.NotContains(t, protojson.Format(approval), "private")
	request := &v1.ApproveRequest{Id: approval.GetId()}
	for _, actor := range []member{creator, forker, runner, writer, tokenOwner, requester} {
		requireRefusal(t, errorOf(actor.Approvals.Approve(tm.ctx, request)), codes.PermissionDenied, "has worked in its session")
	}
	tm.admin.coppice("project", "add", "other")
	for _, outsider := range []member{stranger.approver, tm.key(&v1.CreateKeyRequest{Role: v1.Role_ROLE_APPROVER, Project: "other"})} {
		requireRefusal(t, errorOf(outsider.Approvals.Approve(tm.ctx, request)), codes.NotFound, "there is no approval")
		assert.Empty(t, outsider.coppice("approvals", "ls", "-a", "-q"))
	}
	tm.admin.coppice("approvals", "approve", approval.GetId())
	require.NoError(t, command.Wait())
	assert.Equal(t, "ran\n", command.stdout.String())

	// A create has no session yet. Its caller gives up, and the approval allows one retry.
	create := []string{"create", "--env", "NAME=private", "--label", "for=review"}
	command = tm.developer.background(create...)
	approval = tm.pending(1)[0]
	tm.awaitStderr(command, "waiting for approval to create")
	require.NoError(t, command.Process.Kill())
	require.Error(t, command.Wait())
	shown := tm.viewer.coppice("approvals", "show", approval.GetId())
	requireContainsAll(t, shown, `"for": "review"`, `"NAME"`)
	assert.NotContains(t, shown, "private")
	assert.Contains(t, tm.approver.fails("approvals", "approve", "--session", approval.GetId()), "only be approved once")
	tm.approve(approval.GetId())
	tm.developer.coppice(create...)
	tm.admin.coppice("approvals", "timeout", "1s")
	requireRefusal(t, errorOf(tm.developer.Sessions.CreateSession(tm.ctx, &v1.CreateSessionRequest{
		Env: map[string]string{"NAME": "private"}, Labels: map[string]string{"for": "review"},
	})), codes.DeadlineExceeded, "has expired")
}

func TestTheWebhookIsSignedAndRetried(t *testing.T) {
	t.Parallel()
	tm, events := newTeam(t), &lineLog{}
	var key atomic.Value
	var failed atomic.Bool
	url := tm.serve("hook", func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		signature := hmac.New(sha256.New, key.Load().([]byte))
		fmt.Fprintf(signature, "%s.%s.%s", r.Header.Get("webhook-id"), r.Header.Get("webhook-timestamp"), body)
		assert.Equal(t, "v1,"+base64.StdEncoding.EncodeToString(signature.Sum(nil)), r.Header.Get("webhook-signature"))
		var post struct {
			Type string
			Data struct{ Request struct{ Summary string } }
		}
		if assert.NoError(t, json.Unmarshal(body, &post)); !failed.Swap(true) {
			w.WriteHeader(http.StatusServiceUnavailable)
		} else {
			events.add(post.Type + " " + post.Data.Request.Summary)
		}
	})
	assert.Contains(t, tm.admin.fails("approvals", "webhook", "set", "http://"+toolsHost), "https")
	secret := strings.TrimPrefix(tm.admin.coppice("approvals", "webhook", "set", url), "whsec_")
	decoded, err := base64.StdEncoding.DecodeString(secret)
	require.NoError(t, err)
	key.Store(decoded)
	tm.setCeiling(`lifecycle_decision := {"verdict": "ask"}`)
	askAndDeny := func() {
		command := tm.developer.background("create")
		tm.approver.coppice("approvals", "deny", tm.pending(1)[0].GetId(), "--reason", "no room")
		require.Error(t, command.Wait())
		assert.Contains(t, command.stderrText(), "no room")
	}
	askAndDeny()
	tm.eventually(func(c *assert.CollectT) {
		assert.ElementsMatch(c, []string{"approval.pending create the session", "approval.denied create the session"}, events.all())
	})

	db, err := database.Open(theStack.Config.Redis)
	require.NoError(t, err)
	defer db.Close()
	names, err := db.Redis.Keys(tm.ctx, database.OrgKey(tm.name, "*")).Result()
	require.NoError(t, err)
	require.Contains(t, names, database.OrgKey(tm.name, "approval-settings"))
	for _, name := range names {
		for _, value := range db.Redis.HVals(tm.ctx, name).Val() {
			assert.False(t, strings.Contains(value, secret) || strings.Contains(value, string(decoded)), name)
		}
	}

	// The only loopback address that the stack may reach is 127.0.0.1.
	unlisted, err := net.Listen("tcp", "127.0.0.2:0")
	require.NoError(t, err)
	defer unlisted.Close()
	tm.admin.coppice("approvals", "webhook", "set", "https://"+unlisted.Addr().String())
	askAndDeny()
	tm.eventually(func(c *assert.CollectT) {
		assert.Contains(c, tm.admin.coppice("approvals", "settings"), "not a public one")
	})
}

// It runs alone, since it restarts services.
func TestAHeldRequestSurvivesRestarts(t *testing.T) {
	tm := newTeam(t)
	url, received := tm.sink()
	session := tm.developer.coppice("create", "--policy", "@ask-before-write", "--allow", toolsHost)
	restart := func(part string) {
		old, err := theStack.PID(tm.ctx, part)
		require.NoError(t, err)
		require.NoError(t, syscall.Kill(old, syscall.SIGKILL))
		// Wait for the new process, since the dying one could use up the approval.
		tm.eventually(func(c *assert.CollectT) {
			pid, err := theStack.PID(tm.ctx, part)
			require.NoError(c, err)
			assert.NotEqual(c, old, pid)
		})
	}
	request, upload := tm.developer.shell(session, "curl -sS -d one "+url), make(chan error, 1)
	go func() {
		upload <- tm.developer.Upload(tm.ctx, session, "a", strings.NewReader("a"), client.TransferOptions{})
	}()
	waiting := tm.pending(2)
	restart("scheduler")
	for _, approval := range waiting {
		tm.approve(approval.GetId())
	}
	assert.Equal(t, "taken", request())
	require.NoError(t, <-upload)

	request = tm.developer.shell(session, "curl -sS --retry 30 --retry-all-errors --retry-delay 1 -d two "+url)
	id := tm.pending(1)[0].GetId()
	restart("gateway")
	tm.approve(id)
	assert.Contains(t, request(), "taken")
	assert.Equal(t, []string{"POST one", "POST two"}, received.all())
}
