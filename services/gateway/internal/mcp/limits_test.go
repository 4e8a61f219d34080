package mcp

import (
	"strings"
	"testing"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/assert"
)

func TestTheLimitsOfABody(t *testing.T) {
	for _, c := range []struct {
		most int
		says string
		with func(n int) string
	}{
		{4 * units.MiB, "over 4 MiB", func(n int) string { return call + strings.Repeat(" ", n-len(call)) }},
		{64, "over 64 messages", func(n int) string { return "[" + strings.Repeat("{},", n-1) + call + "]" }},
		// The message, its params and their arguments are three levels.
		{64, "over 64 deep", func(n int) string { return changed(`"/"`, strings.Repeat("[", n-3)+strings.Repeat("]", n-3)) }},
	} {
		body, err := Parse([]byte(c.with(c.most)))
		assert.NoError(t, err)
		assert.NotNil(t, body)
		_, err = Parse([]byte(c.with(c.most + 1)))
		assert.ErrorContains(t, err, c.says)
	}
}
