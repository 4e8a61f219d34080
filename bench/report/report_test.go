package report

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestPercentilesAreByNearestRank(t *testing.T) {
	var samples []time.Duration
	for i := 200; i > 0; i-- {
		samples = append(samples, time.Duration(i)*time.Millisecond)
	}
	all := Summarise("", samples)
	assert.Equal(t, []float64{100, 180, 198}, []float64{all.P50, all.P90, all.P99})
	assert.InDelta(t, 200, Percentile(samples[:1], 50), 0)
}

func TestTargetsAreOfTheFirstBaselinesMedian(t *testing.T) {
	measured := []Figures{{P50: 25, P99: 41}, {P50: 100, P99: 500}, {P50: 1}}
	assert.Equal(t, []ratio{{"p50", 0.25, 0.25, new(true)}, {"p99", 0.41, 0.4, new(false)}}, NewRow(measured, PoolUse{}, 0.25, 0.4).Ratios)
	assert.Equal(t, []ratio{{Of: "p50", Ratio: 0.25}}, NewRow(measured, PoolUse{}, 0, 0).Ratios)
}

func TestHTTPSComparesMedianRatesAndLatencies(t *testing.T) {
	measured := func(latency time.Duration, rates ...float64) Route {
		return Route{Rates: rates, Latencies: []time.Duration{latency}}
	}
	direct, mitm := measured(time.Millisecond, 9000), measured(5*time.Millisecond, 300, 100, 200)
	result := NewHTTPS(16, direct, mitm, measured(3*time.Millisecond, 1000), direct)
	assert.True(t, result.Reached)
	assert.InDelta(t, 2, result.Gateway.Added, 0.001)
	assert.False(t, NewHTTPS(16, direct, mitm, measured(time.Millisecond, 5000, 999, 998), direct).Reached)
}
