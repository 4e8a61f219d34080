package rows

import (
	"fmt"
	"time"

	"github.com/coppice/coppice/bench/report"
	"github.com/coppice/coppice/bench/rig"
)

// sample is one measurement. It times only the part that counts.
type sample func() (time.Duration, error)

// setup prepares for a row's samples. Cleanups that it gives to Bench.Later run when the row ends.
type setup func(*rig.Bench) (sample, error)

// series is something that is timed again and again.
type series struct {
	name  string
	setup setup
}

// Measure alternates a row with its baselines, so that changes in the machine's speed affect them alike.
func (row Row) Measure(b *rig.Bench) (_ report.Row, err error) {
	awaitRefills := b.AwaitPool
	if row.defaultPool {
		if b, err = startDefaultStack(b); err != nil {
			return report.Row{}, err
		}
		awaitRefills = b.AwaitQuiet
	}
	all := append([]series{{row.Name, row.setup}}, row.baselines...)
	samples, times := make([]sample, len(all)), make([][]time.Duration, len(all))
	for i, one := range all {
		if samples[i], err = one.setup(b); err != nil {
			return report.Row{}, fmt.Errorf("prepare %s: %w", one.name, err)
		}
	}
	round := func() error {
		for i, sample := range samples {
			if err := awaitRefills(); err != nil {
				return err
			}
			took, err := sample()
			if err != nil {
				return fmt.Errorf("%s: %w", all[i].name, err)
			}
			times[i] = append(times[i], took)
		}
		return nil
	}

	// The first round warms caches, and is left out.
	if err := round(); err != nil {
		return report.Row{}, err
	}
	clear(times)
	pool, err := b.CountPoolUse(func() (err error) {
		for i := 0; i < max(1, b.Samples/max(1, row.fewer)) && err == nil; i++ {
			err = round()
		}
		return err
	})
	if err != nil {
		return report.Row{}, err
	}
	measured := make([]report.Figures, len(all))
	for i, one := range all {
		measured[i] = report.Summarise(one.name, times[i])
	}
	return report.NewRow(measured, pool, row.p50, row.p99), nil
}
