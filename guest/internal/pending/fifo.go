package pending

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/guest/internal/machine"
	"github.com/coppice/coppice/guest/internal/registers"
)

// When gVisor pauses a thread that is waiting to open a named pipe, the open fails with EINTR, and
// a program such as cat exits. So before a pause, the daemon stops such a thread itself, sets its
// registers to repeat the open, and releases it once the pause must have begun.

// holdTime is how long a pause may take to begin.
const holdTime = 2 * time.Second

// held records the threads that the last call of ProtectPipeOpens stopped.
var held struct {
	sync.Mutex
	release chan struct{}
	pids    []int
}

// ProtectPipeOpens stops an imminent pause from failing processes that are waiting to open a named
// pipe. It skips multithreaded processes, whose runtimes retry the open themselves.
func ProtectPipeOpens() {
	if _, err := os.Stat("/proc/self/syscall"); err == nil {
		return // This is Linux, not gVisor.
	}
	held.Lock()
	defer held.Unlock()
	if held.release != nil {
		close(held.release)
	}
	earlier, release := held.pids, make(chan struct{})
	held.release, held.pids = release, nil
	hold := func() {
		select {
		case <-release:
		case <-time.After(holdTime):
		}
	}
	pids, _ := machine.Processes()
	for _, pid := range pids {
		dir := fmt.Sprint("/proc/", pid)
		status := readStatus(dir)
		// A thread that was just released needs a moment to block in open again.
		for tries := 0; tries < attempts && slices.Contains(earlier, pid) && len(status) > 0 && !strings.HasPrefix(status["State"], "S"); tries++ {
			time.Sleep(retryDelay)
			status = readStatus(dir)
		}
		if strings.HasPrefix(status["State"], "S") && status["Threads"] == "1" {
			if c, ok := trace(pid, hold); ok && isOpen(c.number) {
				held.pids = append(held.pids, pid)
			}
		}
	}
}

func isOpen(number uint64) bool {
	return number == sysOpen || number == unix.SYS_OPENAT || number == sysCreat
}

// repeatOpen makes a stopped thread repeat its interrupted open when it resumes.
func repeatOpen(tid int, r *registers.Call) bool {
	if !isOpen(r.Number()) || r.Result() != -int64(unix.EINTR) {
		return false
	}
	r.Fail(errRestartAlways)
	return r.Store(tid) == nil
}
