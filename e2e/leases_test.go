package e2e

import (
	"bytes"
	"context"
	"crypto/rand"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/coppice/coppice/client"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// transcript is the output of a program that is still running.
type transcript struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (t *transcript) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.text.Write(p)
}

func (t *transcript) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.text.String()
}

// backgroundCLI is a run of the command line that a test watches.
type backgroundCLI struct {
	*exec.Cmd
	stdout, stderr transcript
}

func (r *rig) startCLI(args ...string) *backgroundCLI {
	r.t.Helper()
	c := &backgroundCLI{Cmd: r.Command(r.ctx, args...)}
	c.Stdout, c.Stderr = &c.stdout, &c.stderr
	require.NoError(r.t, c.Start())
	return c
}

func (c *backgroundCLI) exitCode() int {
	_ = c.Wait() // The code says all.
	return c.ProcessState.ExitCode()
}

func (r *rig) awaitText(output *transcript, text string) {
	r.t.Helper()
	r.eventually(func(c *assert.CollectT) { assert.Contains(c, output.String(), text) })
}

// templateName returns a new name, which is removed when the test ends.
func (r *rig) templateName() string {
	name := strings.ToLower(rand.Text())
	r.t.Cleanup(func() { _, _ = r.Templates.DeleteTemplate(r.ctx, &v1.DeleteTemplateRequest{Template: name}) })
	return name
}

func (r *rig) dockerfile(text string) string {
	path := filepath.Join(r.t.TempDir(), "Dockerfile")
	require.NoError(r.t, os.WriteFile(path, []byte(text), 0o644))
	return path
}

// awaitLabelled waits until one running session has the label.
func (r *rig) awaitLabelled(key, value string) (s session) {
	r.t.Helper()
	r.eventually(func(c *assert.CollectT) {
		found, err := client.Collect(r.ListSessions(r.ctx, &v1.ListSessionsRequest{Labels: map[string]string{key: value}, States: []v1.SessionState{running}}))
		require.NoError(c, err)
		require.Len(c, found, 1)
		s = session{r, found[0].GetId()}
	})
	return s
}

func (s session) awaitDeleted() {
	s.t.Helper()
	s.eventually(func(c *assert.CollectT) {
		assert.ErrorContains(c, errorOf(s.Sessions.GetSession(s.ctx, &v1.GetSessionRequest{Session: s.id})), "there is no session")
	})
	s.awaitSandboxes(0)
}

// gatedTemplate makes a template whose sessions become ready when /tmp/pass appears in
// them, and fail to when /tmp/fail does.
func (r *rig) gatedTemplate() string {
	r.t.Helper()
	source, name := r.create(), r.templateName()
	r.cli("template", "build", name, "--session", source.id+"@"+source.snapshot(disk), "--cold", "--ready-timeout", "5m",
		"--start", "until test -e /tmp/fail; do sleep 0.1; done; echo no config; exit 3", "--ready", "test -e /tmp/pass")
	return name
}

func TestPromise1ARepeatedCreateStillWaitsForTheReadyCheck(t *testing.T) {
	r := exclusive(t)
	template := r.gatedTemplate()
	failing := r.startCLI("create", "--template", template, "--label", template+"=fails")
	passing := r.startCLI("create", "--template", template, "--label", template+"=passes")
	fails, passes := r.awaitLabelled(template, "fails"), r.awaitLabelled(template, "passes")
	r.own(passes.id)
	// A tick does the same to a session that is slow to become ready.
	fails.snapshot(disk)

	require.NoError(t, r.Signal(r.ctx, "scheduler", syscall.SIGKILL))
	fails.sh("touch /tmp/fail")
	passes.sh("touch /tmp/pass")
	assert.NotZero(t, failing.exitCode())
	assert.Contains(t, failing.stderr.String(), `code 3, and says "no config"`)
	assert.Empty(t, r.sessions(map[string]string{template: "fails"}))
	assert.Zero(t, passing.exitCode(), passing.stderr.String())
	assert.Equal(t, passes.id, strings.TrimSpace(passing.stdout.String()))
}

func TestPromise5ACreateThatIsAbandonedBeforeItIsReadyIsUndone(t *testing.T) {
	r := shared(t)
	template := r.gatedTemplate()
	create := func(ctx context.Context, label string) (session, <-chan error) {
		done := make(chan error, 1)
		go func() {
			done <- errorOf(r.Sessions.CreateSession(ctx, &v1.CreateSessionRequest{RequestId: template + label, Template: template, Labels: map[string]string{template: label}}))
		}()
		return r.own(r.awaitLabelled(template, label).id), done
	}
	// These three are older than the one that is abandoned, so their leases would expire first.
	ready, readyDone := create(r.ctx, "ready")
	ready.sh("touch /tmp/pass")
	require.NoError(t, <-readyDone)
	slow, slowDone := create(r.ctx, "slow")

	ctx, abandon := context.WithCancel(r.ctx)
	used, _ := create(ctx, "used")
	used.sh("echo work >file")
	abandoned, _ := create(ctx, "abandoned")
	abandon()
	abandoned.awaitDeleted()
	ready.sh("true")
	used.sh("sleep 3; grep work file")
	slow.sh("touch /tmp/pass")
	require.NoError(t, <-slowDone)

	again, againDone := create(r.ctx, "abandoned")
	again.sh("touch /tmp/fail")
	refused(t, <-againDone, codes.FailedPrecondition, "no config")
	assert.Empty(t, r.sessions(map[string]string{template: "abandoned"}))
}

func TestABuildThatIsKilledOrInterruptedLeavesNoSession(t *testing.T) {
	r := shared(t)
	file := r.dockerfile("FROM template://base\nRUN echo step $((6*7)); sleep 999")
	build := func() (*backgroundCLI, session) {
		name := r.templateName()
		builder := r.startCLI("template", "build", name, "--dockerfile", file)
		r.awaitText(&builder.stderr, "step 42")
		return builder, r.awaitLabelled("coppice.build", name)
	}
	interrupted, kept := build()
	killed, orphan := build()
	require.NoError(t, killed.Process.Kill())
	killed.exitCode()
	orphan.awaitDeleted()

	// The other build has been running for longer than a lease lasts.
	kept.sh("true")
	require.NoError(t, interrupted.Process.Signal(syscall.SIGINT))
	assert.Equal(t, 130, interrupted.exitCode())
	refused(t, errorOf(r.Sessions.GetSession(r.ctx, &v1.GetSessionRequest{Session: kept.id})), codes.NotFound, "no session")

	refused(t, r.KeepAlive(r.ctx, r.create().id), codes.FailedPrecondition, "not ephemeral")
}
