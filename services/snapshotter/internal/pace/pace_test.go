package pace

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"golang.org/x/sys/unix"
)

func TestOnlyBackgroundStepsHaveLowPriority(t *testing.T) {
	priorities := func(pace Pace) []int {
		found := make([]int, 3)
		pace(len(found), func(i int) { found[i], _ = unix.Getpriority(unix.PRIO_PROCESS, unix.Gettid()) })
		return found
	}
	usual := priorities(Foreground)
	// The system call returns 20 less the niceness.
	assert.Equal(t, []int{20 - niceness, 20 - niceness, 20 - niceness}, priorities(Background))
	assert.Equal(t, usual, priorities(Foreground))
}
