package rig

import (
	"errors"
	"time"

	"github.com/prometheus/procfs"

	"github.com/coppice/coppice/internal/rpc"
)

// BusyCores waits for a span, and returns how many of the host's processors were busy on average.
func (b *Bench) BusyCores(span time.Duration) (float64, error) {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return 0, err
	}
	first, firstErr := proc.Stat()
	began := time.Now()
	slept := rpc.Sleep(b.Ctx, span)
	last, lastErr := proc.Stat()
	// The kernel times idleness exactly, but only samples what it is busy with, which misjudges short wake-ups.
	unused := func(s procfs.Stat) float64 { return s.CPUTotal.Idle + s.CPUTotal.Iowait + s.CPUTotal.Steal }
	return float64(len(last.CPU)) - (unused(last)-unused(first))/time.Since(began).Seconds(), errors.Join(firstErr, slept, lastErr)
}

// AwaitQuiet waits until the host is nearly idle. It is for a pool that follows demand, whose size
// is not known.
func (b *Bench) AwaitQuiet() error {
	// The span must outlast the 50 ms after a start, in which the pool does not refill yet.
	const span, mostBusy = 120 * time.Millisecond, 0.2
	for range time.Minute / span {
		if busy, err := b.BusyCores(span); err != nil || busy < mostBusy {
			return err
		}
	}
	return errors.New("the machine is not idle")
}
