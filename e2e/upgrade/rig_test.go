//go:build upgrade

package upgrade

import (
	"context"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/testing/protocmp"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/e2e/site"
	"github.com/coppice/coppice/e2e/stack"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	siteName    = "api.example.test"
	secretValue = "a value that opens nothing"
)

// rig is one stack, whose methods fail the test on an error.
type rig struct {
	*stack.Stack
	t    *testing.T
	ctx  context.Context
	site *site.Site
}

// startOldRelease runs the programs in COPPICE_TEST_OLD_BIN. All that their sandboxes can
// reach is a server on loopback, which says whether a request had the secret.
func startOldRelease(t *testing.T) *rig {
	old := os.Getenv("COPPICE_TEST_OLD_BIN")
	require.NotEmpty(t, old, "COPPICE_TEST_OLD_BIN is not set: run `make test-upgrade`")
	server, err := site.Serve(siteName, t.TempDir(), http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if req.Header.Get("Authorization") == "Bearer "+secretValue {
			_, _ = io.WriteString(w, "authorised")
		}
	}))
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, server.Close()) })

	r := newRig(t, server)
	r.Program = filepath.Join(old, "coppice")
	require.NoError(t, r.Up())
	return r
}

// newRig makes a stack that is not up yet.
func newRig(t *testing.T, server *site.Site, trustedRuntimes ...string) *rig {
	options := stack.Options{Isolation: "gvisor", Settings: map[string]any{"node.pool_size": 0}}
	if len(trustedRuntimes) > 0 {
		options.Settings["node.runtimes.trusted"] = trustedRuntimes
	}
	server.Connect(&options)
	s, err := stack.New(options)
	require.NoError(t, err)
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(s.Logs(20))
		}
		assert.NoError(t, s.Close())
	})
	ctx, cancel := context.WithTimeout(t.Context(), stack.Scaled(15*time.Minute))
	t.Cleanup(cancel)
	return &rig{Stack: s, t: t, ctx: ctx, site: server}
}

// useNewBuild makes every later command, including up, run today's programs.
func (r *rig) useNewBuild() { r.Program = stack.Bin("coppice") }

// state is a path in a service's state directory.
func (r *rig) state(path ...string) string {
	return filepath.Join(r.DataDir, "state", filepath.Join(path...))
}

func (r *rig) coppice(args ...string) string {
	r.t.Helper()
	output, err := r.Coppice(r.ctx, args...)
	require.NoError(r.t, err)
	return output
}

func (r *rig) coppiceWithInput(input string, args ...string) {
	r.t.Helper()
	cmd := r.Command(r.ctx, args...)
	cmd.Stdin = strings.NewReader(input)
	output, err := cmd.CombinedOutput()
	require.NoError(r.t, err, "%s", output)
}

func (r *rig) sh(session, script string) string {
	r.t.Helper()
	return r.coppice("exec", session, "--", "bash", "-ec", script)
}

func (r *rig) eventually(check func(*assert.CollectT)) {
	r.t.Helper()
	require.EventuallyWithT(r.t, check, stack.Scaled(4*time.Minute), 250*time.Millisecond)
}

// assertSame compares messages, or collections of them.
func (r *rig) assertSame(want, got any, what string) {
	r.t.Helper()
	assert.Empty(r.t, cmp.Diff(want, got, protocmp.Transform()), what)
}

func (r *rig) session(name string) *v1.Session {
	r.t.Helper()
	found, err := r.Sessions.GetSession(r.ctx, &v1.GetSessionRequest{Session: name})
	require.NoError(r.t, err)
	return found.GetSession()
}

func (r *rig) template(name string) *v1.Template {
	r.t.Helper()
	found, err := r.Templates.GetTemplate(r.ctx, &v1.GetTemplateRequest{Template: name})
	require.NoError(r.t, err)
	return found.GetTemplate()
}

// snapshots lists those of a session's snapshots that have a cause.
func (r *rig) snapshots(session string, cause v1.SnapshotCause) (found []*v1.Snapshot) {
	r.t.Helper()
	for snapshot, err := range r.ListSnapshots(r.ctx, &v1.ListSnapshotsRequest{Session: session}) {
		require.NoError(r.t, err)
		if snapshot.GetCause() == cause {
			found = append(found, snapshot)
		}
	}
	return found
}

func (r *rig) events(session string) []*v1.Event {
	r.t.Helper()
	events, err := client.Collect(r.WatchEvents(r.ctx, &v1.WatchEventsRequest{Session: session}))
	require.NoError(r.t, err)
	return events
}

// sandboxIDs maps each session that has a sandbox to that sandbox.
func (r *rig) sandboxIDs() map[string]string {
	r.t.Helper()
	all, err := r.Sandboxes()
	require.NoError(r.t, err)
	ids := map[string]string{}
	for _, sandbox := range all {
		if sandbox.SessionID != "" {
			ids[sandbox.SessionID] = sandbox.ID
		}
	}
	return ids
}

// inBucket lists the objects that match a pattern.
func (r *rig) inBucket(pattern string) []string {
	r.t.Helper()
	paths, err := filepath.Glob(r.state("snapshotter", "storage-local", pattern))
	require.NoError(r.t, err)
	return paths
}
