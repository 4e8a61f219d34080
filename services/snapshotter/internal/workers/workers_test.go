package workers

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"golang.org/x/sys/unix"
)

func TestOnlyBackgroundStepsHaveLowPriority(t *testing.T) {
	priorities := func(run Runner) []int {
		found := make([]int, 3)
		run(len(found), func(i int) { found[i], _ = unix.Getpriority(unix.PRIO_PROCESS, unix.Gettid()) })
		return found
	}
	usual := priorities(Foreground)
	// The system call returns 20 minus the niceness.
	assert.Equal(t, []int{20 - niceness, 20 - niceness, 20 - niceness}, priorities(Background))
	assert.Equal(t, usual, priorities(Foreground))
}
