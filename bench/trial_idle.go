package main

import (
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/docker/go-units"
	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/internal/rpc"
)

const (
	idlers = 300
	// idleSpan holds one full tick of each session, and six of its disk.
	idleSpan = time.Minute
)

// idleSessions measures the whole host, so that the kernel's and the services' shares count.
func idleSessions(b *bench) ([]comparison, error) {
	// What is cached now would be evicted to make room, unseen.
	unix.Sync()
	if err := errors.Join(b.awaitPool(), os.WriteFile("/proc/sys/vm/drop_caches", []byte("3"), 0)); err != nil {
		return nil, err
	}
	before, err := readHost()
	for i := 0; i < idlers && err == nil; i++ {
		var id string
		if id, err = b.subject(0, nil); err == nil {
			err = b.exec(id, "true")
		}
	}
	// The first ticks have that command to save, and the sessions are idle after them.
	if err := errors.Join(err, rpc.Sleep(b.ctx, 3*idleSpan/2)); err != nil {
		return nil, err
	}
	first, firstErr := readHost()
	slept := rpc.Sleep(b.ctx, idleSpan)
	last, lastErr := readHost()

	memory := compare("MiB", (before.free-last.free)/idlers/units.MiB, "the limit", 35).named("idle-memory").within(1)
	memory.Note = fmt.Sprintf("each of %d; %.1f MiB of it cannot be reclaimed", idlers, (before.available-last.available)/idlers/units.MiB)
	cpu := compare("% of a core", 100*(last.busy-first.busy)/idleSpan.Seconds(), "the limit", 10).named("idle-cpu").within(1)
	return []comparison{memory, cpu}, errors.Join(firstErr, slept, lastErr)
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
