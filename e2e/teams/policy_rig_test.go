package teams

import (
	"errors"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/e2e/site"
	"github.com/coppice/coppice/e2e/stack"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

const toolsHost = "tools.test"

// toolsSite serves toolsHost, where each test has paths of its own.
var toolsSite = http.NewServeMux()

func init() {
	setupHooks = append(setupHooks, func(options *stack.Options) error {
		dir, err := os.MkdirTemp("", "coppice-tools-")
		if err != nil {
			return err
		}
		served, err := site.Serve(toolsHost, dir, toolsSite)
		if err == nil {
			served.Connect(options)
			cleanupHooks = append(cleanupHooks, func() error { return errors.Join(served.Close(), os.RemoveAll(dir)) })
		}
		return err
	})
}

// lineLog is a list of lines that is safe for concurrent use.
type lineLog struct {
	mu    sync.Mutex
	lines []string
}

func (j *lineLog) add(line string) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.lines = append(j.lines, line)
}

func (j *lineLog) all() []string {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Clone(j.lines)
}

// serve returns the URL of a handler.
func (tm *team) serve(name string, handler http.HandlerFunc) string {
	path := "/" + tm.name + "/" + name
	toolsSite.Handle(path, handler)
	return "https://" + toolsHost + path
}

// sink returns a URL that accepts any request, and a log of the methods and bodies that it receives.
func (tm *team) sink() (string, *lineLog) {
	received := &lineLog{}
	return tm.serve("sink", func(w http.ResponseWriter, r *http.Request) {
		if body, err := io.ReadAll(r.Body); err == nil {
			received.add(strings.TrimSpace(r.Method + " " + string(body[:min(len(body), 200)])))
			_, _ = io.WriteString(w, "taken\n")
		}
	}), received
}

func (tm *team) file(name, content string) string {
	path := filepath.Join(tm.t.TempDir(), name)
	require.NoError(tm.t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func (tm *team) setCeiling(rules string) {
	tm.admin.coppice("policy", "ceiling", "set", tm.file("ceiling.rego", "package ceiling\n"+rules))
}

// pending waits until count approvals are pending, and returns them newest first.
func (tm *team) pending(count int) (found []*v1.Approval) {
	tm.t.Helper()
	tm.eventually(func(c *assert.CollectT) {
		var err error
		found, err = client.Collect(tm.viewer.ListApprovals(tm.ctx, &v1.ListApprovalsRequest{State: v1.ApprovalState_APPROVAL_STATE_PENDING, PageSize: 5}))
		require.NoError(c, err)
		require.Len(c, found, count)
	})
	return found
}

func (tm *team) approve(id string) {
	tm.t.Helper()
	require.NoError(tm.t, errorOf(tm.approver.Approvals.Approve(tm.ctx, &v1.ApproveRequest{Id: id})))
}

// shell starts a script in a session, and returns a function that waits for its output.
func (m member) shell(session, script string) func() string {
	var output strings.Builder
	done := make(chan error, 1)
	go func() {
		done <- errorOf(m.Run(m.ctx, session, &v1.Command{Args: []string{"sh", "-c", "exec 2>&1; " + script}}, client.Streams{Stdout: &output}))
	}()
	return func() string {
		m.t.Helper()
		require.NoError(m.t, <-done)
		return strings.TrimSpace(output.String())
	}
}

// background is a `coppice` command that is running in the background.
type background struct {
	*exec.Cmd
	stdout strings.Builder
	stderr lineLog
}

func (b *background) Write(p []byte) (int, error) {
	b.stderr.add(string(p))
	return len(p), nil
}

func (b *background) stderrText() string { return strings.Join(b.stderr.all(), "") }

func (m member) background(args ...string) *background {
	b := &background{Cmd: m.command(args...)}
	b.Stdout, b.Stderr = &b.stdout, b
	require.NoError(m.t, b.Start())
	return b
}

func (tm *team) awaitStderr(b *background, text string) {
	tm.t.Helper()
	tm.eventually(func(c *assert.CollectT) { assert.Contains(c, b.stderrText(), text) })
}

// awaitAuditRecords waits until the audit log's records of an action match wanted. Each is
// written as `VERDICT rule key tool`.
func (tm *team) awaitAuditRecords(action v1.AuditAction, wanted ...string) {
	tm.t.Helper()
	tm.eventually(func(c *assert.CollectT) {
		var lines []string
		for record, err := range tm.admin.ListAuditRecords(tm.ctx, &v1.ListAuditRecordsRequest{Action: action}) {
			require.NoError(c, err)
			lines = append(lines, strings.Join(strings.Fields(strings.Join([]string{
				strings.TrimPrefix(record.GetDecision().GetVerdict().String(), "VERDICT_"), record.GetDecision().GetRule(), record.GetCaller().GetKeyName(), record.GetTool(), record.GetReason(),
			}, " ")), " "))
		}
		assert.Subset(c, lines, wanted)
	})
}

func requireContainsAll(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		require.Contains(t, text, part)
	}
}
