package main

import (
	"testing"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/assert"
)

func TestGuestLimitFitsTheHostAndTheMemory(t *testing.T) {
	for _, c := range []struct {
		host               hostFiles
		memory, soft, hard uint64
	}{
		{20_000, 64 * units.GiB, 4096, 6144},
		{maxHostFiles, 128 * units.MiB, 8192, 12_288},
		{maxHostFiles, 2 * units.GiB, 16_384, 24_576},
		{maxHostFiles, 64 * units.GiB, 65_536, 98_304},
	} {
		soft, hard := c.host.guestLimit(c.memory)
		assert.Equal(t, []uint64{c.soft, c.hard}, []uint64{soft, hard}, "%+v", c)
	}
}

func TestTheGuestIsNeverGivenTheDriversReserve(t *testing.T) {
	const host hostFiles = 20_000
	limit := host.softLimit(0)
	assert.Greater(t, host.softLimit(limit), limit+1000, "a full table gets room for other commands")
	for range 100 {
		limit = host.softLimit(limit)
	}
	assert.Less(t, limit, uint64(host)-256)
	assert.Less(t, host.softLimit(uint64(host)), uint64(host)-256)
}
