package pool

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestThePoolGrowsWithMissesAndShrinksWithoutCreates(t *testing.T) {
	usual, large := Shape{TemplateDigest: "d", CPUs: 1}, Shape{TemplateDigest: "d", CPUs: 8}
	d := newDemand(2, 3)
	d.usual = usual
	wanted := func() []int { return []int{d.wanted(usual), d.wanted(large)} }

	d.note(large, true)
	assert.Equal(t, []int{2, 0}, wanted(), "one create is no demand")
	d.note(large, true)
	assert.Equal(t, []int{2, 1}, wanted())
	for range 50 {
		d.note(usual, true)
	}
	assert.Equal(t, []int{5, 1}, wanted(), "three times the size in all")

	d.endPeriod()
	assert.Equal(t, []int{5, 1}, wanted())
	d.note(usual, false)
	d.endPeriod()
	assert.Equal(t, []int{3, 0}, wanted())
	d.endPeriod()
	assert.Equal(t, []int{2, 0}, wanted())
	assert.Equal(t, 4, d.spare)
}
