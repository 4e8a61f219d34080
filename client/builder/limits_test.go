//go:build long

package builder

import (
	"strings"
	"testing"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/assert"
)

func TestTheLimitOfADockerfile(t *testing.T) {
	parse := func(size int) error {
		text := "FROM scratch\n" + strings.Repeat("# a comment\n", size/10)
		return (&dockerBuild{Dockerfile: Dockerfile{Text: strings.NewReader(text[:size])}}).parse()
	}
	assert.NoError(t, parse(units.MiB))
	assert.ErrorContains(t, parse(units.MiB+1), "over 1 MiB")
}
