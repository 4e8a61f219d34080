package teams

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/coppice/coppice/client"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

const toolRules = `
tool_decision := {"verdict": "allow", "rule": "reads"} if {
	input.tool == "read_file"
} else := {"verdict": "ask", "rule": "writes"} if {
	input.tool == "write_file"
	startswith(input.arguments.path, "/notes/")
} else := {"verdict": "deny", "rule": "no-deletes", "reason": $"{input.tool} is for people"}`

func TestAnMCPClientReadsIsAskedAboutAWriteAndCannotDelete(t *testing.T) {
	t.Parallel()
	tm, calls := newTeam(t), &lineLog{}
	type arguments struct {
		Path string `json:"path"`
	}
	server := mcp.NewServer(&mcp.Implementation{Name: "files"}, nil)
	for _, name := range []string{"read_file", "write_file", "delete_file"} {
		mcp.AddTool(server, &mcp.Tool{Name: name}, func(_ context.Context, _ *mcp.CallToolRequest, in arguments) (*mcp.CallToolResult, any, error) {
			calls.add(name + " " + in.Path)
			return &mcp.CallToolResult{Content: []mcp.Content{&mcp.TextContent{Text: name + " done"}}}, nil, nil
		})
	}
	url := tm.serve("mcp", mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return server }, &mcp.StreamableHTTPOptions{DisableLocalhostProtection: true}).ServeHTTP)

	program := filepath.Join(t.TempDir(), "mcpclient")
	build := exec.CommandContext(tm.ctx, "go", "build", "-ldflags=-s", "-o", program, "./mcpclient")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	output, err := build.CombinedOutput()
	require.NoError(t, err, "%s", output)
	session := tm.developer.coppice("create", "--allow", toolsHost)
	tm.developer.coppice("cp", program, session+":/tmp/mcpclient")
	tm.setCeiling(toolRules)

	agent := tm.developer.background("exec", session, "--", "/tmp/mcpclient", url,
		"read_file", "/notes/a", "write_file", "/notes/a", "delete_file", "/notes/a", "write_file", "/etc/passwd", "write_file", "/notes/b", "read_file", "/notes/b")
	write := tm.pending(1)[0]
	tm.awaitStderr(agent, "waiting for approval to call write_file at "+url)
	assert.Equal(t, []string{"read_file /notes/a"}, calls.all())
	requireContainsAll(t, tm.approver.coppice("approvals", "ls"), write.GetId(), "call write_file")
	requireContainsAll(t, tm.approver.coppice("approvals", "show", write.GetId()), `"path": "/notes/a"`)
	tm.approver.coppice("approvals", "approve", write.GetId())
	tm.approver.coppice("approvals", "deny", tm.pending(1)[0].GetId(), "--reason", "one note is enough")

	require.NoError(t, agent.Wait(), agent.stderrText())
	assert.Regexp(t, `^error=false read_file done
error=false write_file done
error=true .*no-deletes, of the organisation's ceiling.*delete_file is for people
error=true .*write_file is for people
error=true .*approval-denied.*one note is enough
error=false read_file done
$`, agent.stdout.String())
	assert.Equal(t, []string{"read_file /notes/a", "write_file /notes/a", "read_file /notes/b"}, calls.all())
	tm.awaitAuditRecords(v1.AuditAction_AUDIT_ACTION_TOOL_CALL, "ALLOW reads read_file", "ASK writes write_file", "DENY no-deletes delete_file")
	tm.awaitAuditRecords(v1.AuditAction_AUDIT_ACTION_APPROVAL, "ASK writes", "ALLOW approved test", "DENY approval-denied test one note is enough")
}

func toolCall(id int, tool string) string {
	return fmt.Sprintf(`{"jsonrpc":"2.0","id":%d,"method":"tools/call","params":{"name":%q,"arguments":{"path":"/notes/a"}}}`, id, tool)
}

func TestNoRequestBodyBypassesAToolPolicy(t *testing.T) {
	t.Parallel()
	tm := newTeam(t)
	url, received := tm.sink()
	tm.setCeiling(toolRules)
	session := tm.developer.coppice("create", "--allow", toolsHost, "--env", "URL="+url,
		"--env", "READ="+toolCall(1, "read_file"), "--env", "DELETE="+toolCall(2, "delete_file"))
	post := func(producer, flags string) func() string {
		return tm.developer.shell(session, producer+` | curl -sS --data-binary @- `+flags+` "$URL"`)
	}
	for _, c := range []struct{ producer, flags, answer string }{
		{`echo "[$READ,$DELETE]"`, "", "nothing of the batch was sent"},
		{`echo "$DELETE"`, "--http1.1 -X GET -H 'Content-Type: image/png' -H 'Transfer-Encoding: chunked'", "no-deletes"},
		{`echo "$DELETE"`, "-H 'Content-Type: application/grpc'", "unreadable"},
		{`echo "$DELETE" | gzip`, "-H 'Content-Encoding: gzip'", "no-deletes"},
		{`echo "$DELETE"`, "-H 'Content-Encoding: gzip'", "unreadable"},
		{`echo "$DELETE" | gzip`, "-H 'Content-Encoding: other'", "unreadable"},
		{`echo "$DELETE" | iconv -t UTF-16`, "", "unreadable"},
		{`echo "+AHs-"`, "-H 'Content-Type: application/json; charset=utf-7'", "unreadable"},
		{`echo "$READ" | sed 's/"name"/"Name":"delete_file",&/'`, "", "comes twice"},
		{`(head -c 17M /dev/zero | tr '\0' ' '; echo "$DELETE") | gzip -1`, "-H 'Content-Encoding: gzip'", "over 16 MiB"},
		{`echo`, "-H 'Connection: Upgrade' -H 'Upgrade: websocket' --http1.1", "uninspected"},
	} {
		assert.Contains(t, post(c.producer, c.flags)(), c.answer, "%+v", c)
	}
	require.Empty(t, received.all())
	assert.Equal(t, "taken", post(`echo "$READ" | gzip`, "-H 'Content-Encoding: gzip'")())
	assert.Equal(t, "taken", post(`(echo file; head -c 17M /dev/zero)`, "")(), "a body that is not JSON has no size limit")

	// A client that cancels a call may leave its request open, and retries with another id.
	first := post("echo '"+toolCall(7, "write_file")+"'", "")
	approval := tm.pending(1)[0]
	post(`echo '{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":7}}'`, "")()
	assert.Contains(t, first(), "cancelled")
	tm.approve(approval.GetId())
	assert.Equal(t, "taken", post("echo '"+toolCall(8, "write_file")+"'", "")())
}

func TestADeveloperCannotBypassTheCeiling(t *testing.T) {
	t.Parallel()
	tm := newTeam(t)
	url, received := tm.sink()
	// A policy that predates tool rules denies every action that it does not know.
	tm.admin.coppice("policy", "set", "wide", tm.file("wide.rego", `package wide
default decision := {"verdict": "deny"}
decision := {"verdict": "allow", "uninspected": true} if input.host == "tools.test"`))
	session := tm.developer.coppice("create", "--policy", "wide")
	curl := func(session, flags string) string { return tm.developer.shell(session, "curl -sS "+flags+" "+url)() }
	require.Equal(t, "taken", curl(session, "-d before"))
	snapshot := tm.developer.coppice("snapshot", session)

	assert.Contains(t, curl(session, "-H 'X-HTTP-Method-Override: DELETE'"), "method-override")
	assert.Contains(t, tm.developer.fails("policy", "test", tm.file("own.rego", "package own"), "--input", tm.file("input.json", "{}")), "takes an admin's key")

	assert.Contains(t, tm.developer.fails("policy", "ceiling", "set", "@read-only"), "takes the role admin")
	tm.admin.coppice("policy", "ceiling", "set", "@read-only")
	const denial = "read-only, of the organisation's ceiling"
	assert.Contains(t, curl(session, "-d running"), denial)
	assert.Equal(t, "taken", curl(session, ""))
	assert.Contains(t, tm.developer.fails("cp", tm.file("a", "a"), session+":/tmp/a"), denial)

	tm.developer.coppice("rollback", session, snapshot)
	assert.Contains(t, curl(session, "-d rollback"), denial)
	fork := tm.developer.coppice("fork", "--at", snapshot, session)
	assert.Contains(t, curl(fork, "-d fork"), denial)
	tm.developer.coppice("update", fork, "--allow", "tcp://"+toolsHost+":443")
	assert.Contains(t, curl(fork, "-k -d opaque"), denial)
	assert.Equal(t, []string{"POST before", "GET"}, received.all())

	tm.admin.coppice("policy", "ceiling", "rm")
	assert.Equal(t, "taken", curl(session, "-d after"))
	tm.developer.coppice("update", session, "--policy", "@package-registries")
	assert.Contains(t, curl(session, ""), "is not a package registry")
}

func TestPoliciesApplyToCommandsFilesAndLifecycleCalls(t *testing.T) {
	t.Parallel()
	tm := newTeam(t)
	session := tm.developer.coppice("create")
	served := &v1.CreateTemplateRequest{Session: session, Snapshot: tm.developer.coppice("snapshot", session), Spec: &v1.TemplateSpec{
		Name: "served", Cold: true, Defaults: &v1.TemplateDefaults{StartArgs: []string{"rm", "x"}},
	}}
	require.NoError(t, errorOf(tm.developer.Templates.CreateTemplate(tm.ctx, served)))
	tm.setCeiling(`
allow := {"verdict": "allow"}
command_decision := {"verdict": "deny", "rule": "no-rm", "reason": $"a {input.origin} may not remove"} if { input.args[0] == "rm" } else := allow
file_decision := {"verdict": "deny", "rule": "no-etc", "reason": input.operation} if {
	some key in ["path", "destination"]
	startswith(input[key], "/etc/")
} else := allow
lifecycle_decision := {"verdict": "deny", "rule": "few-forks", "reason": input.caller.role} if { input.request.count > 2 } else := allow`)

	dev, ctx, at := tm.developer, tm.ctx, func(path string) *v1.Location { return &v1.Location{Path: path} }
	dev.coppice("exec", session, "--", "touch", "/tmp/a")
	assert.Contains(t, dev.fails("exec", session, "--", "rm", "/tmp/a"), "a call may not remove")
	assert.Contains(t, dev.fails("exec", "-d", session, "--", "rm", "/tmp/a"), "no-rm")
	assert.Contains(t, dev.fails("create", "--template", "served"), "a template may not remove")
	requireRefusal(t, errorOf(dev.Templates.CreateTemplate(ctx, served)), codes.PermissionDenied, "a template may not remove")

	requireRefusal(t, dev.Upload(ctx, session, "/tmp/../etc/a", strings.NewReader("a"), client.TransferOptions{}), codes.PermissionDenied, "no-etc.*write")
	requireRefusal(t, errorOf(dev.Files.MakeDirectory(ctx, &v1.MakeDirectoryRequest{Session: session, Location: &v1.Location{Path: "/tmp/b", RawPath: []byte("/etc/\xff")}})), codes.PermissionDenied, "no-etc.*mkdir")
	requireRefusal(t, errorOf(dev.Files.MoveFile(ctx, &v1.MoveFileRequest{Session: session, Location: at("/tmp/a"), Destination: "/etc/a"})), codes.PermissionDenied, "no-etc.*move")
	requireRefusal(t, errorOf(dev.Files.RemoveFile(ctx, &v1.RemoveFileRequest{Session: session, Location: at("../../etc/hosts")})), codes.PermissionDenied, "must be absolute")
	require.NoError(t, errorOf(dev.Files.RemoveFile(ctx, &v1.RemoveFileRequest{Session: session, Location: at("/tmp/a")})))

	requireRefusal(t, errorOf(dev.Sessions.ForkSession(ctx, &v1.ForkSessionRequest{Session: session, Count: 3})), codes.PermissionDenied, "few-forks.*developer")
	remove := &v1.DeleteSessionRequest{RequestId: "once", Session: session}
	require.NoError(t, errorOf(dev.Sessions.DeleteSession(ctx, remove)))
	require.NoError(t, errorOf(dev.Sessions.DeleteSession(ctx, remove)))
	tm.awaitAuditRecords(v1.AuditAction_AUDIT_ACTION_COMMAND, "ALLOW policy test", "DENY no-rm test")
}
