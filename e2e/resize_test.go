package e2e

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestADiskGrowsUnderItsProcesses(t *testing.T) {
	s := shared(t).createBy("--disk", "1GiB")
	const needsRoom = "fallocate -l 1200M big && rm big"
	token := s.mark()
	s.sh("! { " + needsRoom + "; } && rm -f big")
	small := s.snapshot(disk)
	ask := s.startEchoServer()

	s.cli("update", s.id, "--disk", "2GiB")
	ask("after growing")
	s.requireMark(token)
	s.sh(needsRoom)

	s.rollback(small)
	assert.Equal(t, token, s.sh(needsRoom+" && cat mark"))
	code, _, stderr := outcome(t, s.Command(s.ctx, "update", s.id, "--disk", "1GiB"))
	assert.Equal(t, 1, code)
	assert.Contains(t, stderr, "can only grow")
}

func TestOtherMemoryNeedsARestart(t *testing.T) {
	s := shared(t).create()
	token := s.mark()
	code, _, stderr := outcome(t, s.Command(s.ctx, "update", s.id, "--memory", "1GiB"))
	assert.Equal(t, 1, code)
	assert.Contains(t, stderr, "--restart")
	s.requireMark(token)

	s.cli("update", s.id, "--memory", "1GiB", "--restart")
	assert.Equal(t, token, s.sh(`! pgrep python3 && python3 -Sc 'b"x" * (600 << 20)' && cat mark`))
}
