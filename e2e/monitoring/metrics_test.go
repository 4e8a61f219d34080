package monitoring

import (
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/client"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

func scrape(t require.TestingT) string {
	status, text := request(t, "GET", "http://"+metricsAddress+"/metrics", "")
	require.Equal(t, 200, status)
	return text
}

// value adds up the series of a metric that have all the labels. There must be one.
func value(t require.TestingT, scraped, name string, labels ...string) (sum float64) {
	found := false
lines:
	for line := range strings.Lines(scraped) {
		for _, label := range labels {
			if !strings.Contains(line, label) {
				continue lines
			}
		}
		if strings.HasPrefix(line, name+"{") {
			number, err := strconv.ParseFloat(strings.TrimSpace(line[strings.LastIndex(line, " "):]), 64)
			require.NoError(t, err)
			sum, found = sum+number, true
		}
	}
	require.True(t, found, "there is no series %s with %v", name, labels)
	return sum
}

func TestMetricsSayWhatHappened(t *testing.T) {
	work(t)
	eventually(t, func(c *assert.CollectT) {
		scraped := scrape(c)
		for _, service := range []string{"scheduler", "node", "snapshotter", "credentials", "gateway", "edge"} {
			assert.Positive(c, value(c, scraped, "coppice_service_up", `service="`+service))
			assert.Positive(c, value(c, scraped, "process_resident_memory_bytes", `service="`+service))
		}
		for _, series := range [][]string{
			{"coppice_operations_total", `operation="create"`, `outcome="done"`},
			{"coppice_operation_step_duration_seconds_sum", `operation="suspend"`, `step="upload"`},
			{"coppice_call_duration_seconds_sum", `service="scheduler"`, `method="coppice.v1.SessionService/CreateSession"`},
			{"coppice_calls_total", `code="Unauthenticated"`},
			{"coppice_plugin_calls_total", `plugin="storage-local"`, `method="Put"`, `code="OK"`},
			{"coppice_http_requests_total", `route="POST /sandboxes/{id}/pause"`, `status="2xx"`},
			{"coppice_egress_decisions_total", `verdict="deny"`},
			{"coppice_storage_bytes_total", `direction="upload"`},
			{"coppice_snapshot_pause_seconds_sum"},
			{"coppice_node_ready", `node="local"`},
			{"coppice_node_disk_free_bytes"},
			{"coppice_usage_stored_bytes", `organisation="default"`},
		} {
			assert.Positive(c, value(c, scraped, series[0], series[1:]...), "%v", series)
		}
		assert.Positive(c, value(c, scraped, "coppice_pool_hits_total")+value(c, scraped, "coppice_pool_misses_total"))
		assert.Zero(c, value(c, scraped, "coppice_snapshot_lag_seconds"), "all is stored")
		assert.NotContains(c, scraped, private)
	})
}

func TestDenialsByAPolicyAndByAPersonAreCounted(t *testing.T) {
	ctx, source := within(t), filepath.Join(t.TempDir(), "strict.rego")
	require.NoError(t, os.WriteFile(source, []byte(`package strict
file_decision := {"verdict": "deny"}
command_decision := {"verdict": "ask"}
`), 0o600))
	coppice(t, "policy", "set", "strict", source)
	id := coppice(t, "create", "--policy", "strict")
	require.Error(t, theStack.Command(ctx, "cp", source, id+":/tmp/").Run())

	held := theStack.Command(ctx, "exec", id, "--", "true")
	require.NoError(t, held.Start())
	var pending []*v1.Approval
	eventually(t, func(c *assert.CollectT) {
		pending, _ = client.Collect(theStack.ListApprovals(ctx, &v1.ListApprovalsRequest{}))
		assert.NotEmpty(c, pending)
	})
	coppice(t, "approvals", "deny", pending[0].GetId())
	require.Error(t, held.Wait())
	coppice(t, "rm", id)

	scraped := scrape(t)
	for _, series := range [][]string{
		{"coppice_policy_decisions_total", `action="file"`, `verdict="deny"`},
		{"coppice_policy_decisions_total", `action="command"`, `verdict="ask"`},
		{"coppice_policy_decisions_total", `action="command"`, `verdict="deny"`},
		{"coppice_approvals_total", `state="pending"`},
		{"coppice_approvals_total", `state="denied"`},
	} {
		assert.EqualValues(t, 1, value(t, scraped, series[0], series[1:]...), "%v", series)
	}
}

func TestTheDashboardAndTheAlertsNameRealMetrics(t *testing.T) {
	work(t)
	scraped := scrape(t)
	for _, file := range []string{"dashboard.json", "alerts.yml"} {
		names := regexp.MustCompile(`coppice_\w+`).FindAllString(deployed(t, file), -1)
		require.NotEmpty(t, names)
		for _, name := range names {
			assert.True(t, strings.Contains(scraped, "\n"+name+"{"), "%s names %s", file, name)
		}
	}
}
