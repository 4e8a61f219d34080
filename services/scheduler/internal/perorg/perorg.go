// Package perorg does some work for every organisation, so that one whose Redis shard is
// unreachable does not hold up the others.
package perorg

import (
	"cmp"
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/coppice/coppice/internal/rpc"
)

const (
	// sequentialTime is how long organisations are handled one at a time, which keeps Redis
	// connections free for the API. After that, the remaining ones run concurrently.
	sequentialTime = 500 * time.Millisecond
	// listTimeout is how long a round waits for the list of organisations.
	listTimeout = 2 * time.Second
)

// start calls do for each organisation, and may return before the calls do.
func start(orgs []string, do func(i int, org string)) *sync.WaitGroup {
	late, cancel := context.WithTimeout(context.Background(), sequentialTime)
	defer cancel()
	var calls sync.WaitGroup
	for i, org := range orgs {
		done := make(chan struct{})
		calls.Go(func() {
			defer close(done)
			do(i, org)
		})
		select {
		case <-done:
		case <-late.Done():
		}
	}
	return &calls
}

// Each calls do for every organisation, perhaps concurrently, and returns the first error.
func Each(orgs []string, do func(org string) error) error {
	failures := make([]error, len(orgs))
	start(orgs, func(i int, org string) { failures[i] = do(org) }).Wait()
	return cmp.Or(failures...)
}

// Loop is a background job.
type Loop struct {
	// Doing describes the job in the log, after the words "could not".
	Doing string
	Every time.Duration
	// List names the organisations. If it fails, its previous result is used.
	List func(context.Context) ([]string, error)
	// Pass is called concurrently for different organisations, but never for the same one.
	Pass func(ctx context.Context, org string) error
}

// Run repeats the job until ctx ends. A round skips the organisations whose last pass
// has not returned.
func (l Loop) Run(ctx context.Context) {
	var orgs []string
	var busy sync.Map
	// An outage fails every organisation, so only one failure is logged at a time.
	failures := make(chan error, 1)
	report := func(err error) {
		if err != nil && ctx.Err() == nil {
			select {
			case failures <- err:
			default:
			}
		}
	}
	for ctx.Err() == nil {
		listing, cancel := context.WithTimeout(ctx, listTimeout)
		if listed, err := l.List(listing); err == nil {
			orgs = listed
		} else {
			report(rpc.Wrap(err, "list the organisations"))
		}
		cancel()
		start(orgs, func(_ int, org string) {
			if _, taken := busy.LoadOrStore(org, true); !taken {
				defer busy.Delete(org)
				report(rpc.Wrap(l.Pass(ctx, org), "organisation "+org))
			}
		})
		select {
		case err := <-failures:
			slog.Warn("could not "+l.Doing, "error", err)
		default:
		}
		_ = rpc.Sleep(ctx, l.Every)
	}
}
