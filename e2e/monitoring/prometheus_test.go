//go:build long

package monitoring

import (
	"encoding/json"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/e2e/stack"
)

func tool(t *testing.T, name string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(within(t), filepath.Join(stack.Checkout(), ".tools", "prometheus", name), args...)
	cmd.Dir = filepath.Join(stack.Checkout(), "deploy", "monitoring")
	return cmd
}

func TestPromtoolPassesTheAlertsAndTheScrape(t *testing.T) {
	work(t)
	for _, args := range [][]string{{"check", "config", "prometheus.yml"}, {"test", "rules", "alerts_test.yml"}, {"check", "metrics"}} {
		cmd := tool(t, "promtool", args...)
		cmd.Stdin = strings.NewReader(scrape(t))
		output, err := cmd.CombinedOutput()
		assert.NoError(t, err, "%v: %s", args, output)
	}
}

func TestPrometheusAnswersEveryPanel(t *testing.T) {
	const address = "127.0.0.1:9090"
	work(t)
	dir := t.TempDir()
	for _, name := range []string{"prometheus.yml", "alerts.yml"} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(strings.ReplaceAll(deployed(t, name), "interval: 15s", "interval: 1s")), 0o600))
	}
	server := tool(t, "prometheus", "--config.file", filepath.Join(dir, "prometheus.yml"), "--storage.tsdb.path", dir, "--web.listen-address", address)
	require.NoError(t, server.Start())
	t.Cleanup(func() { _, _ = server.Process.Kill(), server.Wait() })
	answers := func(query string) {
		eventually(t, func(c *assert.CollectT) {
			_, answer := request(c, "GET", "http://"+address+"/api/v1/query?query="+url.QueryEscape(query), "")
			assert.Contains(c, answer, `"value"`, query)
		})
	}
	answers(`count_over_time(up[1m]) > 1 and up == 1`)
	coppice(t, "run", "--", "true")

	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	require.NoError(t, json.Unmarshal([]byte(deployed(t, "dashboard.json")), &dashboard))
	require.NotEmpty(t, dashboard.Panels)
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			answers(strings.ReplaceAll(target.Expr, "$__rate_interval", "5m"))
		}
	}
}
