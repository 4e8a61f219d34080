//go:build deploy

package deploy

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/e2e/tour"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

func TestNomad(t *testing.T) {
	j := newNomadJobs(t)
	// Each builds on those before it.
	for _, part := range []struct {
		name string
		run  func(*testing.T, *nomadJobs)
	}{
		{"TheTour", func(t *testing.T, j *nomadJobs) {
			require.NoError(t, tour.OnDeployment(t.Context(), tour.Deployment{User: j.user, Site: j.world.tour, Volumes: j.volumes, Restart: j.restart}))
		}},
		{"ARequestWaitsForItsApproval", func(t *testing.T, j *nomadJobs) { j.world.checkApprovals(t, j.user) }},
		{"OneEdgeTakesAnothersToken", edgesShareTokens},
		{"EveryServiceOffersMetrics", metricsAreRegistered},
		{"AnUpdateLeavesSandboxesAndCommandsRunning", updateKeepsSandboxes},
		{"AnUpdateStopsAtANodeThatIsNotReady", badUpdateStops},
		{"ADrainMovesSessionsAndAStopSuspendsThem", drainMovesSessions},
	} {
		passed := t.Run(part.name, func(part2 *testing.T) {
			j.t = part2
			defer func() { j.t = t }()
			part.run(part2, j)
		})
		if !passed {
			return
		}
	}
}

func fetch(t *testing.T, method, url, body string, headers ...string) string {
	request, err := http.NewRequestWithContext(t.Context(), method, url, strings.NewReader(body))
	require.NoError(t, err)
	for pair := range slices.Chunk(headers, 2) {
		request.Header.Set(pair[0], pair[1])
	}
	response, err := new(http.Transport).RoundTrip(request)
	require.NoError(t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	require.Less(t, response.StatusCode, http.StatusMultipleChoices, "%s: %s", url, text)
	return string(text)
}

func (j *nomadJobs) urls(service string) []string {
	return strings.Fields(j.nomad("service", "info", "-t", "{{range .}}http://{{.Address}}:{{.Port}} {{end}}", service))
}

func edgesShareTokens(t *testing.T, j *nomadJobs) {
	edges := j.urls("coppice-edge")
	require.Len(t, edges, 2)
	var made struct{ SandboxID, EnvdAccessToken string }
	require.NoError(t, json.Unmarshal([]byte(fetch(t, http.MethodPost, edges[0]+"/sandboxes", `{"templateID": "base"}`, "X-Api-Key", j.apiKey)), &made))
	assert.Contains(t, fetch(t, http.MethodGet, edges[1]+"/files?path=/etc/passwd", "",
		"E2b-Sandbox-Id", made.SandboxID, "E2b-Sandbox-Port", "49983", "X-Access-Token", made.EnvdAccessToken), "root:")
	j.coppice("rm", made.SandboxID)
}

func metricsAreRegistered(t *testing.T, j *nomadJobs) {
	targets := j.urls("coppice-metrics")
	require.Len(t, targets, 14)
	for _, target := range targets {
		assert.Contains(t, target, "//"+privatePrefix)
		assert.Contains(t, fetch(t, http.MethodGet, target+"/metrics", ""), "# TYPE ")
	}
}

// echo is an attached command, which numbers the lines that it is sent.
type echo struct {
	session string
	input   *io.PipeWriter
	lines   chan string
	count   int
}

func (e *echo) Write(text []byte) (int, error) {
	e.lines <- string(text)
	return len(text), nil
}

func (j *nomadJobs) attachEcho() *echo {
	e := &echo{session: j.coppice("create"), lines: make(chan string, 8)}
	var input *io.PipeReader
	input, e.input = io.Pipe()
	command, ctx := &v1.Command{Args: []string{"bash", "-c", "while read; do echo -n $((++n)); done"}}, j.t.Context()
	go func() {
		_, err := j.user.Run(ctx, e.session, command, client.Streams{Stdin: input, Stdout: e})
		_ = input.CloseWithError(fmt.Errorf("the command has ended: %v", err)) //nolint:errorlint // it may be nil
	}()
	e.requireAnswers(j.t)
	return e
}

func (e *echo) requireAnswers(t *testing.T) {
	t.Helper()
	_, err := io.WriteString(e.input, "\n")
	require.NoError(t, err)
	e.count++
	select {
	case line := <-e.lines:
		require.Equal(t, fmt.Sprint(e.count), line)
	case <-time.After(stack.Scaled(2 * time.Minute)):
		require.FailNow(t, "the attached command does not answer")
	}
}

func (j *nomadJobs) session(id string) *v1.Session {
	found, err := j.user.Sessions.GetSession(j.t.Context(), &v1.GetSessionRequest{Session: id})
	require.NoError(j.t, err)
	return found.GetSession()
}

// processes are those of a session's sandbox, as the host shows them.
func (j *nomadJobs) processes(id string) []int {
	found, err := j.host(j.nodeDir(j.session(id).GetNode())).SandboxesOf(id)
	require.NoError(j.t, err)
	require.Len(j.t, found, 1)
	require.NotEmpty(j.t, found[0].PIDs)
	return found[0].PIDs
}

func updateKeepsSandboxes(t *testing.T, j *nomadJobs) {
	e := j.attachEcho()
	before, oldest := j.session(e.session), slices.Min(j.processes(e.session))
	for _, job := range []string{controlJob, nodeJob} {
		old, nodes := j.live(job), j.live(nodeJob)
		j.settings[job]["log_format"] = "json"
		j.run(job)
		for deadline := time.Now().Add(stack.Scaled(5 * time.Minute)); !j.deployed(job); time.Sleep(time.Second) {
			require.True(t, time.Now().Before(deadline), "the update of %s does not end", job)
			e.requireAnswers(t)
		}
		for _, a := range j.live(job) {
			assert.False(t, slices.ContainsFunc(old, func(b allocation) bool { return a.ID == b.ID }), "%v was not replaced", a)
		}
		if job == controlJob {
			assert.ElementsMatch(t, nodes, j.live(nodeJob), "nodes follow the schedulers without a restart")
		}
	}
	e.requireAnswers(t)
	assert.Equal(t, before.GetGeneration(), j.session(e.session).GetGeneration())
	assert.Contains(t, j.processes(e.session), oldest)
	j.coppice("rm", e.session)
}

func badUpdateStops(t *testing.T, j *nomadJobs) {
	const setting = "snapshotter.storage.settings.bucket"
	other, err := j.store.NewBucket()
	require.NoError(t, err)
	old := j.live(nodeJob)
	// Every service starts with this, and the node listens, but gets no sandboxes.
	j.settings[nodeJob][setting] = other["bucket"].(string)
	defer delete(j.settings[nodeJob], setting)
	j.run(nodeJob)
	j.eventually(func(c *assert.CollectT) {
		// So many take longer than Nomad watches an allocation for.
		assert.True(c, slices.ContainsFunc(j.live(nodeJob), func(a allocation) bool {
			return a.TaskStates["ready"].Restarts > 10 && !slices.ContainsFunc(old, func(b allocation) bool { return a.ID == b.ID })
		}))
	})
	assert.True(t, slices.ContainsFunc(j.live(nodeJob), func(a allocation) bool { return a.ID == old[0].ID || a.ID == old[1].ID }), "the update went on")
	j.nomad("deployment", "fail", "-detach", j.nomad("job", "deployments", "-latest", "-t", "{{.ID}}", nodeJob))
	j.awaitDeployment(nodeJob)
}

func drainMovesSessions(t *testing.T, j *nomadJobs) {
	e := j.attachEcho()
	j.coppice("exec", e.session, "--", "sh", "-c", "echo kept >/dev/shm/note")
	local := j.coppice("snapshot", "--full", "--name", "early", e.session)
	j.coppice("exec", e.session, "--", "sh", "-c", "echo later >/dev/shm/note")
	from := j.session(e.session).GetNode()
	id := j.nomad("node", "status", "-t", fmt.Sprintf(`{{range .}}{{if eq .Name %q}}{{.ID}}{{end}}{{end}}`, from))
	requireReleased := func(name string) {
		j.eventually(func(c *assert.CollectT) {
			left, err := j.host(j.nodeDir(name)).Leftovers()
			assert.NoError(c, err)
			assert.Empty(c, left)
		})
	}

	j.nomad("node", "drain", "-enable", "-yes", id)
	assert.NotEqual(t, from, j.session(e.session).GetNode(), "the drain ended before the session had moved")
	e.requireAnswers(t)
	requireReleased(from)
	j.coppice("rollback", e.session, local)

	j.nomad("node", "eligibility", "-enable", id)
	j.eventually(func(c *assert.CollectT) {
		nodes, err := client.Collect(j.user.ListNodes(t.Context(), nil))
		require.NoError(c, err)
		for _, node := range nodes {
			assert.True(c, node.GetReady() && !node.GetDraining(), "%v", node)
		}
	})

	j.stop(nodeJob)
	assert.Equal(t, v1.SessionState_SESSION_STATE_SUSPENDED, j.session(e.session).GetState())
	requireReleased("a")
	requireReleased("b")
	j.run(nodeJob)
	j.awaitDeployment(nodeJob)
	assert.Equal(t, "kept", j.coppice("exec", e.session, "--", "cat", "/dev/shm/note"))

	j.coppice("rm", e.session)
	j.stop(nodeJob)
	j.stop(controlJob)
	left, _ := filepath.Glob(filepath.Join(j.dir, "control", "*"))
	assert.Empty(t, left, "a control host keeps no key")
}
