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
	// idleSpan is the longest period of any idle work: Go collects garbage every two minutes.
	idleSpan = 2 * time.Minute
	// calmSpan is how long the host is measured before there are sessions.
	calmSpan = time.Minute
	// settleTime is long enough for every session's first full tick, which has its command to save.
	settleTime = 90 * time.Second
)

// idleSessions measures the whole host's memory, so that the kernel's and the services' shares count.
func idleSessions(b *rig.Bench) ([]report.Comparison, error) {
	// Otherwise the page cache would shrink to make room, and hide the sessions' memory.
	unix.Sync()
	if err := errors.Join(b.AwaitPool(), os.WriteFile("/proc/sys/vm/drop_caches", []byte("3"), 0)); err != nil {
		return nil, err
	}
	calm, err := watchHost(b, calmSpan)
	for i := 0; i < idlers && err == nil; i++ {
		var id string
		if id, err = b.Subject(0, nil); err == nil {
			err = b.Exec(id, "true")
		}
	}
	if err := errors.Join(err, rpc.Sleep(b.Ctx, settleTime)); err != nil {
		return nil, err
	}
	idle, err := watchHost(b, idleSpan)

	memory := report.Compare("MiB", (calm.free-idle.free)/idlers/units.MiB, "the limit", 35).Named("idle-memory").Within(1)
	memory.Note = fmt.Sprintf("each of %d; %.1f MiB of it cannot be reclaimed", idlers, (calm.available-idle.available)/idlers/units.MiB)
	cpu := report.Compare("% of a core", idle.busy-calm.busy, "the limit", 5).Named("idle-cpu").Within(1)
	cpu.Note = fmt.Sprintf("the whole host used %.1f%%, and %.1f%% before the sessions; the largest rises: %s", idle.busy, calm.busy, idle.risesSince(calm))
	return []report.Comparison{memory, cpu}, errors.Join(err, checkRunning(b, idlers))
}

func checkRunning(b *rig.Bench, want int) error {
	all, err := client.Collect(b.ListSessions(b.Ctx, &v1.ListSessionsRequest{States: []v1.SessionState{v1.SessionState_SESSION_STATE_RUNNING}}))
	if err == nil && len(all) != want {
		err = fmt.Errorf("%d of %d sessions still run", len(all), want)
	}
	return err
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
