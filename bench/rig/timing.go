package rig

import (
	"time"

	"golang.org/x/sync/errgroup"
)

// Timed runs steps until one fails.
func Timed(steps ...func() error) (time.Duration, error) {
	began := time.Now()
	for _, step := range steps {
		if err := step(); err != nil {
			return 0, err
		}
	}
	return time.Since(began), nil
}

// Together runs count jobs, up to width at a time.
func Together(count, width int, job func(i int) error) error {
	var jobs errgroup.Group
	jobs.SetLimit(width)
	for i := range count {
		jobs.Go(func() error { return job(i) })
	}
	return jobs.Wait()
}
