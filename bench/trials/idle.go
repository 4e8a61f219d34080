package trials

import (
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/docker/go-units"
	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/bench/rig"

	"github.com/coppice/coppice/bench/report"
	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/internal/rpc"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	idlers = 300
	// idleSpan is long enough for one full tick and six disk ticks of each session.
	idleSpan = time.Minute
)

// idleSessions measures the whole host's memory, so that the kernel's and the services' shares count.
func idleSessions(b *rig.Bench) ([]report.Comparison, error) {
	// Otherwise the page cache would shrink to make room, and hide the sessions' memory.
	unix.Sync()
	if err := errors.Join(b.AwaitPool(), os.WriteFile("/proc/sys/vm/drop_caches", []byte("3"), 0)); err != nil {
		return nil, err
	}
	calm, calmErr := readHost()
	slept := rpc.Sleep(b.Ctx, idleSpan/2)
	before, err := readHost()
	err = errors.Join(calmErr, slept, err)
	for i := 0; i < idlers && err == nil; i++ {
		var id string
		if id, err = b.Subject(0, nil); err == nil {
			err = b.Exec(id, "true")
		}
	}
	// The first ticks have that command to save, and the sessions are idle after them.
	if err := errors.Join(err, rpc.Sleep(b.Ctx, 3*idleSpan/2)); err != nil {
		return nil, err
	}
	own, ownErr := processes(b)
	ownFirst := processorTime(own)
	first, firstErr := readHost()
	slept = rpc.Sleep(b.Ctx, idleSpan)
	last, lastErr := readHost()
	ownLast := processorTime(own)

	memory := report.Compare("MiB", (before.free-last.free)/idlers/units.MiB, "the limit", 35).Named("idle-memory").Within(1)
	memory.Note = fmt.Sprintf("each of %d; %.1f MiB of it cannot be reclaimed", idlers, (before.available-last.available)/idlers/units.MiB)
	cpu := report.Compare("% of a core", 100*(ownLast-ownFirst)/idleSpan.Seconds(), "the limit", 10).Named("idle-cpu").Within(1)
	cpu.Note = fmt.Sprintf("the whole host, with its kernel and other programs, used %.1f%%, and %.1f%% before the sessions",
		100*(last.busy-first.busy)/idleSpan.Seconds(), 100*(before.busy-calm.busy)/(idleSpan/2).Seconds())
	return []report.Comparison{memory, cpu}, errors.Join(ownErr, firstErr, slept, lastErr, checkRunning(b, idlers))
}

func checkRunning(b *rig.Bench, want int) error {
	all, err := client.Collect(b.ListSessions(b.Ctx, &v1.ListSessionsRequest{States: []v1.SessionState{v1.SessionState_SESSION_STATE_RUNNING}}))
	if err == nil && len(all) != want {
		err = fmt.Errorf("%d of %d sessions still run", len(all), want)
	}
	return err
}

// processes lists those of the sandboxes, the services and their plugins.
func processes(b *rig.Bench) (pids []int, _ error) {
	pids, servicesErr := serviceProcesses(b)
	sandboxes, err := b.Sandboxes()
	for _, one := range sandboxes {
		pids = append(pids, one.PIDs...)
	}
	return pids, errors.Join(servicesErr, err)
}

// serviceProcesses lists those of Redis, the services and their plugins.
func serviceProcesses(b *rig.Bench) (pids []int, err error) {
	for _, part := range []string{"supervisor", "redis", "scheduler", "node", "snapshotter", "credentials", "gateway", "edge", "isolation", "storage", "vault"} {
		pid, failure := b.PID(b.Ctx, part)
		pids, err = append(pids, pid), errors.Join(err, failure)
	}
	return pids, err
}

// processorTime includes the child processes that have exited.
func processorTime(pids []int) (seconds float64) {
	for _, pid := range pids {
		if process, err := procfs.NewProc(pid); err == nil {
			stat, _ := process.Stat() // It may have ended.
			stat.UTime, stat.STime = stat.UTime+uint(stat.CUTime), stat.STime+uint(stat.CSTime)
			seconds += stat.CPUTime()
		}
	}
	return seconds
}

// hostUse is in bytes, and in seconds of processor time.
type hostUse struct{ free, available, busy float64 }

func readHost() (hostUse, error) {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return hostUse{}, err
	}
	memory, memoryErr := proc.Meminfo()
	stat, statErr := proc.Stat()
	if err := errors.Join(memoryErr, statErr); err != nil {
		return hostUse{}, err
	}
	cpu := stat.CPUTotal
	return hostUse{float64(*memory.MemFreeBytes), float64(*memory.MemAvailableBytes), cpu.User + cpu.Nice + cpu.System + cpu.IRQ + cpu.SoftIRQ}, nil
}
