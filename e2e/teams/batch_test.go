package teams

import (
	"fmt"
	"mime/multipart"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/coppice/coppice/internal/filebatch"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

const fileRules = `
file_decision := {"verdict": "deny", "rule": "no-etc"} if { startswith(input.path, "/etc/") }
else := {"verdict": "ask", "rule": "careful"} if { input.path == "~/held" }
else := {"verdict": "allow", "rule": "others"}`

func TestPoliciesAndTheAuditLogSeeEachFileOfABatch(t *testing.T) {
	t.Parallel()
	tm := newTeam(t)
	tm.setCeiling(fileRules)
	session := tm.developer.coppice("create")
	write := func(id string, paths ...string) ([]string, error) {
		request := &v1.WriteFilesRequest{RequestId: id, Session: session}
		for _, path := range paths {
			request.Files = append(request.Files, &v1.FileContent{Path: path, Data: []byte(id)})
		}
		response, err := tm.developer.Files.WriteFiles(tm.ctx, request)
		return response.GetPaths(), err
	}
	requireWritten := func(id string, paths []string, want ...string) {
		written, err := write(id, paths...)
		require.NoError(t, err)
		assert.Equal(t, want, written)
	}
	requireRefusal(t, errorOf(write("0", "never", "/tmp/../etc/a")), codes.PermissionDenied, "no-etc")
	requireRefusal(t, errorOf(write("0", "../../etc/a")), codes.PermissionDenied, "must be absolute")
	requireRefusal(t, errorOf(tm.developer.Files.WriteFiles(tm.ctx, &v1.WriteFilesRequest{
		Session: session, Files: []*v1.FileContent{{Path: "never", Data: make([]byte, filebatch.MaxBytes)}},
	})), codes.InvalidArgument, "send fewer")
	requireWritten("1", []string{"a", "dir/b", "held", "never"}, "/home/user/a", "/home/user/dir/b")
	requireWritten("2", []string{"a", "/root/forbidden", "never"}, "/home/user/a")
	requireWritten("1", []string{"a", "dir/b", "held", "never"}, "/home/user/a", "/home/user/dir/b")
	assert.Equal(t, "21 a dir 644 user", tm.developer.coppice("exec", session, "--", "sh", "-c", "echo $(cat a dir/b) $(ls) $(stat -c '%a %U' dir/b)"))

	tm.eventually(func(c *assert.CollectT) {
		var lines []string
		for r, err := range tm.admin.ListAuditRecords(tm.ctx, &v1.ListAuditRecordsRequest{Action: v1.AuditAction_AUDIT_ACTION_WRITE_FILE}) {
			require.NoError(c, err)
			lines = append(lines, fmt.Sprint(r.GetTarget(), " ", strings.TrimPrefix(r.GetOutcome().String(), "AUDIT_OUTCOME_"), " ", r.GetDecision().GetRule()))
		}
		assert.Subset(c, lines, []string{"path=/tmp/../etc/a REFUSED no-etc", "path=a SUCCEEDED others", "path=dir/b SUCCEEDED others", "path=/root/forbidden FAILED others"})
	})
}

func TestAFormOfManyFilesIsWrittenInOrder(t *testing.T) {
	t.Parallel()
	tm := newTeam(t)
	tm.setCeiling(fileRules)
	s := tm.sandboxOf(tm.edge("POST", "/sandboxes", `{"templateID": "base"}`, "X-Api-Key", tm.developer.secret))
	upload := func(pairs ...string) string {
		var body strings.Builder
		form := multipart.NewWriter(&body)
		for i := 0; i < len(pairs); i += 2 {
			part, _ := form.CreateFormFile("file", pairs[i]) // A strings.Builder never fails.
			fmt.Fprint(part, pairs[i+1])
		}
		_ = form.Close()
		return tm.edge("POST", "/files", body.String(),
			"E2b-Sandbox-Id", s.SandboxID, "E2b-Sandbox-Port", "49983", "X-Access-Token", s.EnvdAccessToken, "Content-Type", form.FormDataContentType())
	}
	pairs := []string{"large", "replaced", "large", strings.Repeat("x", 1<<20)}
	for i := range filebatch.MaxFiles + 1 {
		pairs = append(pairs, fmt.Sprint("many/", i), "1")
	}
	answer := make(chan string, 1)
	go func() { answer <- upload(append(pairs, "held", "2", "last", "3")...) }()
	approval := tm.pending(1)[0]
	assert.Contains(t, approval.String(), "~/held")
	tm.approve(approval.GetId())
	assert.Equal(t, filebatch.MaxFiles+5, strings.Count(<-answer, `"path":"/home/user/`))
	assert.Equal(t, "1048576 1001 23", tm.developer.coppice("exec", s.SandboxID, "--", "sh", "-c", "echo $(wc -c <large) $(ls many | wc -l) $(cat held last)"))
	assert.Regexp(t, "^400 .*is a directory", upload("first", "1", "many", "1"))
}
