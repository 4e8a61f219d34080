package monitoring

import (
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

func TestUsageIsCountedOnceThroughRestarts(t *testing.T) {
	ctx, key := within(t), coppice(t, "org", "create", "acme")
	acme := func(args ...string) string {
		cmd := theStack.Command(ctx, args...)
		cmd.Env = append(cmd.Env, "COPPICE_API_KEY="+key)
		output, err := cmd.Output()
		require.NoError(t, err, "%v", args)
		return strings.TrimSpace(string(output))
	}
	total := func(t require.TestingT, period v1.UsagePeriod) *v1.Usage {
		all, err := client.Collect(theStack.ListUsage(ctx, &v1.ListUsageRequest{Organisation: "acme", Period: period, PageSize: 1}))
		require.NoError(t, err)
		sum := &v1.Usage{}
		for _, one := range all {
			sum.CpuSeconds, sum.MemoryByteSeconds, sum.StoredBytes = sum.GetCpuSeconds()+one.GetCpuSeconds(), sum.GetMemoryByteSeconds()+one.GetMemoryByteSeconds(), one.GetStoredBytes()
		}
		return sum
	}
	const days, memory, written = v1.UsagePeriod_USAGE_PERIOD_DAY, 512 * units.MiB, 8 * units.MiB

	asked := time.Now()
	id := acme("create")
	created := time.Now()
	acme("exec", id, "--", "sh", "-c", "head -c "+strconv.Itoa(written)+" /dev/urandom >noise; python3 -c 'import time\nwhile time.process_time() < 1: pass'")
	eventually(t, func(c *assert.CollectT) { assert.Greater(c, total(c, days).GetCpuSeconds(), 0.5) })
	for _, service := range []string{"node", "scheduler", "redis"} {
		require.NoError(t, theStack.Signal(ctx, service, syscall.SIGKILL))
	}
	acme("exec", id, "--", "true")
	suspending := time.Now()
	acme("suspend", id)
	// Whatever the machine's speed, the sandbox had its memory for a time between these.
	least, most := suspending.Sub(created).Seconds(), time.Since(asked).Seconds()

	eventually(t, func(c *assert.CollectT) {
		used, scraped := total(c, days), scrape(c)
		assert.Greater(c, used.GetMemoryByteSeconds()/memory, least)
		assert.Less(c, used.GetMemoryByteSeconds()/memory, most)
		assert.Greater(c, used.GetStoredBytes(), uint64(written))
		assert.InEpsilon(c, used.GetCpuSeconds(), total(c, v1.UsagePeriod_USAGE_PERIOD_HOUR).GetCpuSeconds(), 1e-6)
		assert.InEpsilon(c, used.GetCpuSeconds(), value(c, scraped, "coppice_usage_cpu_seconds_total", `"acme"`), 1e-6)
		assert.InEpsilon(c, used.GetMemoryByteSeconds(), value(c, scraped, "coppice_usage_memory_byte_seconds_total", `"acme"`), 1e-6)
	})
	assert.Regexp(t, `acme +\d{4}-\d\d-\d\d \d\d:00 +\d+\.\d +0\.\d{3} +[\d.]+MiB$`, acme("usage", "--by", "hour"))
	assert.NotContains(t, acme("usage", "--all"), "default")
	_, err := theStack.Usage.ListUsage(client.WithAPIKey(ctx, key), &v1.ListUsageRequest{Organisation: "default"})
	assert.Equal(t, codes.NotFound, status.Code(err))

	acme("rm", id)
	eventually(t, func(c *assert.CollectT) { assert.Zero(c, total(c, days).GetStoredBytes()) })
	coppice(t, "org", "rm", "acme")
	assert.Contains(t, coppice(t, "usage", "--org", "acme", "--json"), `"cpu_seconds"`)
}
