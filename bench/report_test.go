package main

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
	assert.Equal(t, figures{Samples: 200, P50: 100, P90: 180, P99: 198}, summarise("", samples))
	assert.Equal(t, figures{Samples: 1, P50: 200, P90: 200, P99: 200}, summarise("", samples[:1]))
}

func TestATargetIsOfTheRatioOfMedians(t *testing.T) {
	base := []time.Duration{100 * time.Millisecond}
	assert.True(t, *newResult(row{target: 0.25}, []time.Duration{25 * time.Millisecond}, base, poolUse{}).Reached)
	assert.False(t, *newResult(row{target: 0.25}, []time.Duration{26 * time.Millisecond}, base, poolUse{}).Reached)
	assert.Nil(t, newResult(row{}, base, base, poolUse{}).Reached)
}

func TestHTTPSComparesMedianRatesAndLatencies(t *testing.T) {
	measured := func(latency time.Duration, rates ...float64) *route {
		return &route{rates: rates, latencies: []time.Duration{latency}}
	}
	direct, mitm := measured(time.Millisecond, 9000), measured(5*time.Millisecond, 300, 100, 200)
	result := newHTTPSResult(direct, mitm, measured(3*time.Millisecond, 1000), direct)
	assert.True(t, result.Reached)
	assert.InDelta(t, 2, result.Gateway.Added, 0.001)
	assert.False(t, newHTTPSResult(direct, mitm, measured(time.Millisecond, 5000, 999, 998), direct).Reached)
}
