package e2e

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestAnOutOfMemoryKillIsReported(t *testing.T) {
	const hog = `python3 -S -c 'held = [b"x" * (1 << 20) for _ in range(2000)]'`
	s := shared(t).createBy("--memory", "128MiB")
	awaitEvents := func(s session, count int) {
		s.eventually(func(c *assert.CollectT) {
			assert.Equal(c, count, strings.Count(s.cli("events", "--json", s.id), `"out_of_memory"`))
		})
	}

	code, _, stderr := outcome(t, s.Command(s.ctx, "exec", s.id, "--", "bash", "-c", hog))
	assert.Equal(t, 137, code)
	assert.Contains(t, stderr, "ran out of memory")
	awaitEvents(s, 1)
	assert.Contains(t, s.cli("events", s.id), "python3")

	// Nobody waits for this one, so the next caller is told. A restore repeats no event.
	s.suspend()
	_, _, stderr = outcome(t, s.Command(s.ctx, "exec", s.id, "--", "bash", "-c", "(sleep 1; "+hog+") >/dev/null 2>&1 &"))
	assert.NotContains(t, stderr, "memory")
	awaitEvents(s, 2)
	code, _, stderr = outcome(t, s.Command(s.ctx, "exec", s.id, "--", "true"))
	assert.Zero(t, code)
	assert.Contains(t, stderr, "ran out of memory")
	awaitEvents(s, 2)
}
