// Package background runs a scheduler's background jobs.
package background

import (
	"context"
	"log/slog"
	"sync"
	"time"
)

// LongJob is the time limit of a job that may move hundreds of GiB. It only guards against a plugin that hangs.
const LongJob = time.Hour

// Jobs runs named jobs, at most one of each name at a time.
type Jobs struct {
	lifetime context.Context
	running  sync.Map
}

// New returns jobs that are cancelled when lifetime ends.
func New(lifetime context.Context) *Jobs { return &Jobs{lifetime: lifetime} }

// Context ends when the scheduler stops. It is for work that must go on after its caller has left.
func (j *Jobs) Context() context.Context { return j.lifetime }

// Start runs a job unless one of that name is running, and returns a channel that is closed when
// there is nothing more to wait for. A failure is logged as "could not" and the name.
func (j *Jobs) Start(name string, limit time.Duration, job func(context.Context) error) <-chan struct{} {
	done := make(chan struct{})
	if _, busy := j.running.LoadOrStore(name, true); busy {
		close(done)
		return done
	}
	go func() {
		defer close(done)
		defer j.running.Delete(name)
		ctx, cancel := context.WithTimeout(j.lifetime, limit)
		defer cancel()
		if err := job(ctx); err != nil && j.lifetime.Err() == nil {
			slog.Warn("could not "+name, "error", err)
		}
	}()
	return done
}
