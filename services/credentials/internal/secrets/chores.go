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
	discardChore = "discard/"
	refreshChore = "refresh/"

	choresEvery = 500 * time.Millisecond
	// choresAtOnce is for each organisation, so that its slow provider delays no other.
	choresAtOnce = 16
	// failedChoreWait lets the chores behind one that fails have their turn.
	failedChoreWait = 5 * time.Second
)

func schedule(txn *database.Txn, chore string, due time.Time) {
	txn.Do("ZADD", txn.Key(choresKey), due.UnixMilli(), chore)
}

// Run delivers changes, refreshes tokens and deletes loose values until ctx ends.
// It then waits for refreshes under way, whose tokens would be lost.
func (s *Store) Run(ctx context.Context) {
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() { s.db.Listen(ctx, database.OrgKey("*", revisionKey)) })

	tended := map[string]bool{}
	for rpc.Sleep(ctx, choresEvery) == nil {
		orgs, err := s.ring.Organisations(ctx)
		warn(ctx, err, "list organisations")
		for _, org := range orgs {
			if !tended[org] {
				tended[org] = true
				running.Go(func() { s.tend(ctx, org) })
			}
		}
	}
}

func (s *Store) tend(ctx context.Context, org string) {
	var begun sync.Map
	var workers errgroup.Group
	workers.SetLimit(choresAtOnce)
	for ctx.Err() == nil {
		due, err := database.Get(ctx, func() ([]string, error) {
			return s.db.Redis.ZRangeArgs(ctx, redis.ZRangeArgs{
				Key: database.OrgKey(org, choresKey), Start: 0, Stop: time.Now().UnixMilli(), ByScore: true, Count: 1000,
			}).Result()
		})
		warn(ctx, err, "list chores", "organisation", org)
		for _, chore := range due {
			if _, already := begun.LoadOrStore(chore, true); !already {
				workers.Go(func() error {
					defer begun.Delete(chore)
					s.do(ctx, org, chore)
					return nil
				})
			}
		}
		_ = rpc.Sleep(ctx, choresEvery)
	}
	_ = workers.Wait()
}

func (s *Store) do(ctx context.Context, org, chore string) {
	var err error
	if valueID, ok := strings.CutPrefix(chore, discardChore); ok {
		err = s.discard(ctx, org, valueID)
	} else if address, ok := strings.CutPrefix(chore, refreshChore); ok {
		err = s.refresh(ctx, org, address)
	}
	if err == nil || errors.Is(err, database.ErrConflict) {
		return
	}
	warn(ctx, err, "do a chore", "organisation", org, "chore", chore)
	// Should this fail too, the chore is only tried sooner.
	s.db.Redis.ZAddXX(ctx, database.OrgKey(org, choresKey), redis.Z{Member: chore, Score: float64(time.Now().Add(failedChoreWait).UnixMilli())})
}

func warn(ctx context.Context, err error, doing string, about ...any) {
	if err != nil && ctx.Err() == nil {
		slog.Warn("could not "+doing, append(about, "error", err)...)
	}
}
