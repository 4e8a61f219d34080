package pool

import (
	"testing"
	"time"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/assert"
)

const cost = 100 * units.MiB

var (
	builtIn         = source{shape: shape{templateDigest: "d"}}
	first, second   = source{sessionID: "a", snapshotID: "1"}, source{sessionID: "a", snapshotID: "2"}
	morning, midday = time.Unix(1, 0), time.Unix(2, 0)
)

func counts(d *demand, budget uint64) []int {
	wanted := d.wanted(budget)
	return []int{wanted[builtIn], wanted[first], wanted[second]}
}

func TestDemandGrowsWithMissesAndShrinksWithoutStarts(t *testing.T) {
	d := newDemand(2, 3)
	d.defaultSource = builtIn
	d.recordMiss(first, morning, cost, true)
	assert.Equal(t, []int{2, 0, 0}, counts(&d, units.TiB), "a one-off adds nothing")
	d.recordMiss(first, morning, cost, true)
	d.recordMiss(second, morning, cost, false)
	assert.Equal(t, []int{2, 1, 1}, counts(&d, units.TiB))
	for range 50 {
		d.recordMiss(builtIn, morning, cost, true)
	}
	assert.Equal(t, []int{4, 1, 1}, counts(&d, units.TiB), "three times the size in all")

	d.endPeriod(morning)
	d.recordHit(builtIn, morning)
	d.endPeriod(morning)
	assert.Equal(t, []int{3, 1, 1}, counts(&d, units.TiB))
	d.endPeriod(morning.Add(15 * time.Minute))
	assert.Equal(t, []int{2, 1, 1}, counts(&d, units.TiB))
	d.endPeriod(morning.Add(16 * time.Minute))
	assert.Equal(t, []int{2, 0, 0}, counts(&d, units.TiB))
	assert.Empty(t, d.sources)
}

func TestTheBudgetGoesToPinsAndThenToRecentUse(t *testing.T) {
	d := newDemand(2, 100)
	d.defaultSource = builtIn
	for range 3 {
		d.recordMiss(first, morning, cost, false)
		d.recordMiss(second, midday, cost, false)
	}
	assert.Equal(t, []int{2, 0, 0}, counts(&d, cost-1))
	assert.Equal(t, []int{2, 0, 1}, counts(&d, cost))
	assert.Equal(t, []int{2, 1, 2}, counts(&d, 3*cost))
	d.setPins(map[source]int{first: 2})
	assert.Equal(t, []int{2, 2, 1}, counts(&d, 3*cost))

	d.recordFailure(second, midday)
	assert.Equal(t, []int{2, 5, 0}, counts(&d, units.TiB))
}

func TestAPinStartsWithOneSandboxUntilItsCostIsKnown(t *testing.T) {
	d := newDemand(0, 1)
	d.setPins(map[source]int{first: 9})
	assert.Equal(t, []int{0, 1, 0}, counts(&d, 4*cost))
	d.of(first).bytes = cost
	assert.Equal(t, []int{0, 4, 0}, counts(&d, 4*cost))
}

func TestTheBudgetLeavesTheHostATenthOfItsMemory(t *testing.T) {
	assert.EqualValues(t, 100, hostMemory{total: 1000, available: 900}.budget(0, 0))
	assert.EqualValues(t, 500, hostMemory{total: 1000, available: 900}.budget(500, 0))
	assert.EqualValues(t, 60, hostMemory{total: 1000, available: 80}.budget(0, 80))
	assert.Zero(t, hostMemory{total: 1000, available: 10}.budget(0, 80))
}
