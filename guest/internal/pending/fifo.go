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
)

// When gVisor pauses a thread that waits to open a named pipe, that open fails with EINTR,
// and a program such as cat exits. So before a pause the daemon stops such a thread
// itself, sets it up to call open again, and lets it go once the pause must have begun.

// holdTime is how long a pause may take to begin.
const holdTime = 2 * time.Second

// held is the threads that the last call of ProtectPipeOpens has stopped.
var held struct {
	sync.Mutex
	release chan struct{}
	pids    []int
}

// ProtectPipeOpens keeps a pause that is about to begin from failing the processes that
// wait to open a named pipe. Runtimes with several threads repeat such an open themselves.
func ProtectPipeOpens() {
	if _, err := os.Stat("/proc/self/syscall"); err == nil {
		return // This is Linux.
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
		// One that was just let go needs a moment to get back into its open.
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
	return number == unix.SYS_OPEN || number == unix.SYS_OPENAT || number == unix.SYS_CREAT
}

// repeatOpen has a stopped thread make its interrupted open again when it goes on.
func repeatOpen(tid int, r unix.PtraceRegs) bool {
	const syscallInstruction = 2 // bytes
	if !isOpen(r.Orig_rax) || int64(r.Rax) != -int64(unix.EINTR) {
		return false
	}
	r.Rip, r.Rax = r.Rip-syscallInstruction, r.Orig_rax
	return unix.PtraceSetRegs(tid, &r) == nil
}
