// Package monitoring tests what an operator sees of a stack: metrics, traces, logs and
// usage. It runs in a network namespace with no route out.
package monitoring

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/e2e/stack"
)

const (
	// metricsAddress is the target in deploy/monitoring/prometheus.yml.
	metricsAddress = "127.0.0.1:7424"
	// private is in every text that the tests give the stack, and must come out nowhere.
	private = "hunter2"
)

var (
	theStack    *stack.Stack
	theReceiver receiver
)

func TestMain(m *testing.M) {
	stack.RunIsolated("", func() error { return nil }, func() (err error) {
		server := httptest.NewServer(&theReceiver)
		defer server.Close()
		theStack, err = stack.Start(stack.Options{Settings: map[string]any{
			"node.pool_size": 1, "log_format": "json", "log_level": "debug", "metrics.listen": metricsAddress, "usage.interval": "200ms",
			"tracing.endpoint": server.URL, "tracing.headers": map[string]any{"Authorization": receiverKey},
		}})
		if err != nil {
			return err
		}
		if m.Run() != 0 {
			err = errors.New("tests have failed:\n" + theStack.Logs(6))
		}
		return errors.Join(err, theStack.Close())
	})
}

func within(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), stack.Scaled(5*time.Minute))
	t.Cleanup(cancel)
	return ctx
}

func coppice(t *testing.T, args ...string) string {
	t.Helper()
	output, err := theStack.Coppice(within(t), args...)
	require.NoError(t, err)
	return output
}

func eventually(t *testing.T, check func(*assert.CollectT)) {
	t.Helper()
	require.EventuallyWithT(t, check, stack.Scaled(time.Minute), 100*time.Millisecond)
}

// request returns an answer's status and body. The headers are names and values in turn.
func request(t require.TestingT, method, url, body string, headers ...string) (int, string) {
	r, err := http.NewRequest(method, url, strings.NewReader(body))
	require.NoError(t, err)
	for i := 0; i < len(headers); i += 2 {
		r.Header.Set(headers[i], headers[i+1])
	}
	response, err := http.DefaultClient.Do(r)
	require.NoError(t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	return response.StatusCode, string(text)
}

func deployed(t *testing.T, name string) string {
	text, err := os.ReadFile(filepath.Join(stack.Checkout(), "deploy", "monitoring", name))
	require.NoError(t, err)
	return string(text)
}

// The edge is asked to create and to suspend within these traces.
const createTrace, suspendTrace = "c0000000000000000000000000000001", "c0000000000000000000000000000002"

var worked sync.Once

// work gives the stack something of each kind to show, once for all tests.
func work(t *testing.T) { worked.Do(func() { doWork(t) }) }

func doWork(t *testing.T) {
	access, err := client.StackConfig(theStack.DataDir)
	require.NoError(t, err)
	edge := func(path, body, trace string) string {
		status, answer := request(t, "POST", "http://"+theStack.Config.Edge.Listen+path, body,
			"X-Api-Key", access.APIKey, "Traceparent", "00-"+trace+"-00000000000000aa-01", "Tracestate", "note="+private)
		require.Less(t, status, 300, answer)
		return answer
	}
	_, id, _ := strings.Cut(edge("/sandboxes", `{"templateID": "base", "allow_internet_access": false, "envVars": {"A": "`+private+`"}}`, createTrace), `"sandboxID":"`)
	id, _, _ = strings.Cut(id, `"`)

	feed := theStack.Command(within(t), "exec", "-i", id, "--", "sh", "-c", "cat >"+private+"; curl -s http://"+private+".example; true")
	feed.Stdin = strings.NewReader(private)
	require.NoError(t, feed.Run())
	require.Error(t, theStack.Command(within(t), "inspect", private).Run())
	request(t, "GET", "http://"+theStack.Config.Edge.Listen+"/"+private, "")
	_, err = theStack.Organisations.ListOrganisations(client.WithAPIKey(within(t), private), nil)
	require.Error(t, err)

	coppice(t, "snapshot", "--full", id)
	eventually(t, func(c *assert.CollectT) { assert.Positive(c, value(c, scrape(c), "coppice_snapshot_lag_seconds")) })
	edge("/sandboxes/"+id+"/pause", "", suspendTrace)
}
