package pool

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestDemandGrowsWithMissesAndShrinksWithoutCreates(t *testing.T) {
	defaultShape, large := Shape{TemplateDigest: "d", CPUs: 1}, Shape{TemplateDigest: "d", CPUs: 8}
	d := newDemand(2, 3)
	d.defaultShape = defaultShape
	wanted := func() []int { return []int{d.wanted(defaultShape), d.wanted(large)} }

	d.recordCreate(large, true)
	assert.Equal(t, []int{2, 0}, wanted(), "a first create adds nothing")
	d.recordCreate(large, true)
	assert.Equal(t, []int{2, 1}, wanted())
	for range 50 {
		d.recordCreate(defaultShape, true)
	}
	assert.Equal(t, []int{5, 1}, wanted(), "three times the size in all")

	d.endPeriod()
	assert.Equal(t, []int{5, 1}, wanted())
	d.recordCreate(defaultShape, false)
	d.endPeriod()
	assert.Equal(t, []int{3, 0}, wanted())
	d.endPeriod()
	assert.Equal(t, []int{2, 0}, wanted())
	assert.Equal(t, 4, d.spare)
}
