package trials

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/procfs"

	"github.com/coppice/coppice/bench/rig"
)

// hostUse is what the whole host used during a span.
type hostUse struct {
	// free and available are bytes of memory, at the end.
	free, available float64
	// busy is a percentage of one core, and byProgram says who used it.
	busy      float64
	byProgram map[string]float64
}

// watchHost measures the host for a span. The stack's processes must not change meanwhile.
func watchHost(b *rig.Bench, span time.Duration) (hostUse, error) {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return hostUse{}, err
	}
	own, ownErr := ownProcesses(b)
	// Reading every process takes a while, so that happens outside the span.
	earlier, earlierErr := readProcesses(proc)
	busy, busyErr := b.BusyCores(span)
	memory, memoryErr := proc.Meminfo()
	later, laterErr := readProcesses(proc)
	if err := errors.Join(ownErr, earlierErr, busyErr, memoryErr, laterErr); err != nil {
		return hostUse{}, err
	}

	use := hostUse{
		free: float64(*memory.MemFreeBytes), available: float64(*memory.MemAvailableBytes),
		busy: 100 * busy, byProgram: map[string]float64{},
	}
	for pid, process := range later {
		// The kernel's threads are named like kworker/0:1 and jbd2/loop3-8.
		name, _, _ := strings.Cut(process.Comm, "/")
		use.byProgram[cmp.Or(own[pid], name)] += 100 * (process.CPUTime() - earlier[pid].CPUTime()) / span.Seconds()
	}
	return use, nil
}

// ownProcesses says which processes are the stack's sandboxes, and which its services.
func ownProcesses(b *rig.Bench) (map[int]string, error) {
	own := map[int]string{}
	services, servicesErr := serviceProcesses(b)
	for _, pid := range services {
		own[pid] = "the services"
	}
	sandboxes, err := b.Sandboxes()
	for _, one := range sandboxes {
		for _, pid := range one.PIDs {
			own[pid] = "the sandboxes"
		}
	}
	return own, errors.Join(servicesErr, err)
}

func readProcesses(proc procfs.FS) (map[int]procfs.ProcStat, error) {
	all, err := proc.AllProcs()
	stats := map[int]procfs.ProcStat{}
	for _, process := range all {
		// It may have ended.
		if stat, err := process.Stat(); err == nil {
			stats[process.PID] = stat
		}
	}
	return stats, err
}

// risesSince names the programs whose use has grown most.
func (h hostUse) risesSince(before hostUse) string {
	const named = 6
	rise := func(program string) float64 { return h.byProgram[program] - before.byProgram[program] }
	programs := slices.SortedFunc(maps.Keys(h.byProgram), func(a, b string) int { return cmp.Compare(rise(b), rise(a)) })
	var parts []string
	for _, program := range programs[:min(named, len(programs))] {
		parts = append(parts, fmt.Sprintf("%s %.1f", program, rise(program)))
	}
	return strings.Join(parts, ", ")
}
