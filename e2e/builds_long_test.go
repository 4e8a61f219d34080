//go:build long

package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/client"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

func TestABuildSurvivesARestartAtEveryStep(t *testing.T) {
	for _, part := range []string{"scheduler", "node", "snapshotter"} {
		t.Run(part, func(t *testing.T) {
			r := exclusive(t)
			name, before := r.templateName(), len(r.sessions(nil))
			// The build needs all of this quota, so it cannot spare any for what a restart leaves.
			r.cli("org", "update", "default", "--max-sessions", fmt.Sprint(before+2))
			t.Cleanup(func() { r.cli("org", "update", "default", "--max-sessions", "0") })
			builder := r.startCLI("template", "build", name, "--dockerfile", r.dockerfile(fmt.Sprintf(`FROM template://base
RUN echo step $((6*7)); sleep 2; echo %s >>/home/user/built
COPY Dockerfile /tmp/
HEALTHCHECK CMD sleep 3`, name)))
			kill := func() {
				require.NoError(t, r.Signal(r.ctx, part, syscall.SIGKILL))
			}
			for _, step := range []string{"step 42", "COPY", "Making the template"} {
				r.awaitText(&builder.stderr, step)
				kill()
			}
			// The second session is the one that the template's memory is taken from.
			r.eventually(func(c *assert.CollectT) {
				all, err := client.Collect(r.ListSessions(r.ctx, nil))
				require.NoError(c, err)
				assert.Greater(c, len(all), before+1, builder.stderr.String())
			})
			kill()

			require.Zero(t, builder.exitCode(), builder.stderr.String())
			r.eventually(func(c *assert.CollectT) { assert.Len(c, r.sessions(nil), before) })
			assert.Equal(t, name, r.createWith(&v1.CreateSessionRequest{Template: name}).sh("test -s /tmp/Dockerfile && cat /home/user/built"))
		})
	}
}

func TestABuildWhoseEdgeIsKilledLeavesNoSession(t *testing.T) {
	r := exclusive(t)
	name := r.templateName()
	var build struct{ BuildID string }
	require.NoError(t, json.Unmarshal([]byte(r.askEdge(http.MethodPost, "/v3/templates", `{"name": "`+name+`"}`).is(http.StatusAccepted, "buildID")), &build))
	r.askEdge(http.MethodPost, "/v2/templates/"+name+"/builds/"+build.BuildID, `{"steps": [{"type": "RUN", "args": ["sleep 999"]}]}`).is(http.StatusAccepted, "")
	orphan := r.awaitLabelled("coppice.build", name+":latest")
	require.NoError(t, r.Signal(r.ctx, "edge", syscall.SIGKILL))
	orphan.awaitDeleted()
}

func TestAnE2BSandboxAnswersAfterDownAndUp(t *testing.T) {
	r := exclusive(t)
	box, pausedBox := r.createForE2B(), r.createForE2B()
	box.envd("filesystem.Filesystem/MakeDir", `{"path": "kept"}`).is(http.StatusOK, "kept")
	r.askEdge(http.MethodPost, "/sandboxes/"+pausedBox.id+"/pause", "{}").is(http.StatusNoContent, "")
	r.downAndUp(func() {})

	r.askEdge(http.MethodGet, "/sandboxes/"+box.id, "").is(http.StatusOK, `"running"`)
	box.envd("filesystem.Filesystem/Stat", `{"path": "kept"}`).is(http.StatusOK, "kept")
	pausedBox.envd("filesystem.Filesystem/Stat", `{"path": "."}`).is(http.StatusBadGateway, "not found")
}
