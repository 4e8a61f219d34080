package main

import (
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/coppice/coppice/bench/report"
)

// sample is one measurement. It times only the part that counts.
type sample func() (time.Duration, error)

// setup prepares for a row's samples. Cleanups that it gives to bench.later run when the row ends.
type setup func(*bench) (sample, error)

// series is something that is timed again and again.
type series struct {
	name  string
	setup setup
}

// measure alternates a row with its baselines, so that changes in the machine's speed affect them alike.
func (b *bench) measure(row row) (_ report.Row, err error) {
	all := append([]series{{row.name, row.setup}}, row.baselines...)
	samples, times := make([]sample, len(all)), make([][]time.Duration, len(all))
	for i, one := range all {
		if samples[i], err = one.setup(b); err != nil {
			return report.Row{}, fmt.Errorf("prepare %s: %w", one.name, err)
		}
	}
	round := func() error {
		for i, sample := range samples {
			if err := b.awaitPool(); err != nil {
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
	pool, err := b.countPoolUse(func() (err error) {
		for i := 0; i < max(1, b.samples/max(1, row.fewer)) && err == nil; i++ {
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

// countPoolUse is the node's own count of how the pool served what do created.
func (b *bench) countPoolUse(do func() error) (report.PoolUse, error) {
	before, err := b.node()
	if err == nil {
		err = do()
	}
	if err != nil {
		return report.PoolUse{}, err
	}
	after, err := b.node()
	return report.PoolUse{Hits: after.GetPoolHits() - before.GetPoolHits(), Misses: after.GetPoolMisses() - before.GetPoolMisses()}, err
}

// timed runs steps until one fails.
func timed(steps ...func() error) (time.Duration, error) {
	began := time.Now()
	for _, step := range steps {
		if err := step(); err != nil {
			return 0, err
		}
	}
	return time.Since(began), nil
}

// together runs count jobs, up to width at a time.
func together(count, width int, job func(i int) error) error {
	var jobs errgroup.Group
	jobs.SetLimit(width)
	for i := range count {
		jobs.Go(func() error { return job(i) })
	}
	return jobs.Wait()
}
