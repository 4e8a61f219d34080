package process

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"golang.org/x/sys/unix"
)

func TestSignalNamesHaveLinuxsNumbers(t *testing.T) {
	for number := syscall.Signal(1); number <= unix.SIGSYS; number++ {
		assert.EqualValues(t, number, parseSignal(unix.SignalName(number)))
	}
	for text, want := range map[string]uint32{"usr1": 10, hookSignal: 23, "40": 40, "": 0, "SIG": 0, "-1": 0, "INFO": 0} {
		assert.Equal(t, want, parseSignal(text), text)
	}
}
