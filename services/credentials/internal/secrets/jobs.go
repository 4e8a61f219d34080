package secrets

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/errgroup"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/rpc"
)

const (
	discardJob = "discard/"
	refreshJob = "refresh/"

	jobPollInterval = 500 * time.Millisecond
	// parallelJobs applies to each organisation, so that its slow provider delays no other.
	parallelJobs = 16
	// failedJobDelay postpones a failed job, so that it does not block the jobs behind it.
	failedJobDelay = 5 * time.Second
)

func (s *Store) schedule(txn *database.Txn, job string, due time.Time) {
	txn.Do("ZADD", txn.Key(jobsKey), due.UnixMilli(), job)
	s.watcher.Notify(txn)
}

// Run delivers changes to watchers, refreshes OAuth tokens and deletes unreferenced values,
// until ctx ends. It then waits for the refreshes in progress, whose tokens would be lost.
func (s *Store) Run(ctx context.Context) {
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() { s.db.Listen(ctx, database.OrgKey("*", revisionKey)) })

	var active sync.Map
	for rpc.Sleep(ctx, jobPollInterval) == nil {
		orgs, err := s.withDueJobs.Due(ctx)
		warn(ctx, err, "list organisations")
		for _, org := range orgs {
			if _, already := active.LoadOrStore(org, true); !already {
				running.Go(func() {
					defer active.Delete(org)
					s.runJobs(ctx, org)
				})
			}
		}
	}
}

// runJobs runs an organisation's jobs until none is due.
func (s *Store) runJobs(ctx context.Context, org string) {
	var started sync.Map
	var workers errgroup.Group
	workers.SetLimit(parallelJobs)
	for {
		due, err := s.db.Due(ctx, database.OrgKey(org, jobsKey), time.Now(), 1000)
		warn(ctx, err, "list jobs", "organisation", org)
		for _, job := range due {
			if _, already := started.LoadOrStore(job, true); !already {
				workers.Go(func() error {
					defer started.Delete(job)
					s.runJob(ctx, org, job)
					return nil
				})
			}
		}
		if len(due) == 0 || rpc.Sleep(ctx, jobPollInterval) != nil {
			break
		}
	}
	_ = workers.Wait()
}

func (s *Store) runJob(ctx context.Context, org, job string) {
	var err error
	if valueID, ok := strings.CutPrefix(job, discardJob); ok {
		err = s.discard(ctx, org, valueID)
	} else if address, ok := strings.CutPrefix(job, refreshJob); ok {
		err = s.refresh(ctx, org, address)
	}
	if err == nil || errors.Is(err, database.ErrConflict) {
		return
	}
	warn(ctx, err, "run a job", "organisation", org, "job", job)
	// If this fails too, the job is just retried sooner.
	s.db.Redis.ZAddXX(ctx, database.OrgKey(org, jobsKey), redis.Z{Member: job, Score: float64(time.Now().Add(failedJobDelay).UnixMilli())})
}

func warn(ctx context.Context, err error, doing string, about ...any) {
	if err != nil && ctx.Err() == nil {
		slog.Warn("could not "+doing, append(about, "error", err)...)
	}
}
