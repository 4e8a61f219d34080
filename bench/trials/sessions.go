package trials

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/coppice/coppice/bench/rig"

	"github.com/coppice/coppice/bench/report"
	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/rpc"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	fewSleepers, manySleepers = 100, 100_000
	backgroundSpan            = 20 * time.Second
)

// populatedStack is a stack with suspended sessions.
type populatedStack struct {
	*rig.Bench
	db       redis.UniversalClient
	sleepers []string
}

// amongManySessions compares a stack with many suspended sessions to one with few, alternating between them.
func amongManySessions(b *rig.Bench) (all []report.Comparison, err error) {
	var crowds [2]*populatedStack
	for i := range crowds {
		if crowds[i], err = newPopulatedStack(b); err != nil {
			return nil, err
		}
	}
	if err := errors.Join(crowds[0].grow(manySleepers), crowds[1].grow(fewSleepers)); err != nil {
		return nil, err
	}
	const beside = "with 100 sessions"
	background, err := backgroundTraffic(crowds)
	if err != nil {
		return nil, err
	}
	for _, call := range []struct {
		name string
		time func(*populatedStack, int) (time.Duration, error)
	}{{"crowd-create", (*populatedStack).timeCreate}, {"crowd-get", (*populatedStack).timeGet}, {"crowd-list", (*populatedStack).timeList}} {
		var times [2][]time.Duration
		for n := range 2 * b.Samples {
			took, err := call.time(crowds[n%2], n)
			if err != nil {
				return nil, err
			}
			times[n%2] = append(times[n%2], took)
		}
		all = append(all, report.CompareMedians(times[0], beside, times[1]).Named(call.name).Within(1.2))
	}
	return append(all, report.Compare("KiB/s", background[0], beside, background[1]).Named("crowd-background").Within(1.2)), nil
}

func (c *populatedStack) timeCreate(int) (time.Duration, error) {
	took, err := c.CreateAndRun(1, nil)
	return took, errors.Join(err, c.AwaitPool())
}

func (c *populatedStack) timeGet(n int) (time.Duration, error) {
	const stride = 7919
	return rig.Timed(func() error {
		_, err := c.Sessions.GetSession(c.Ctx, &v1.GetSessionRequest{Session: c.sleepers[n*stride%len(c.sleepers)]})
		return err
	})
}

func (c *populatedStack) timeList(int) (time.Duration, error) {
	return rig.Timed(func() error {
		page, err := c.Sessions.ListSessions(c.Ctx, &v1.ListSessionsRequest{PageSize: fewSleepers})
		if count := len(page.GetSessions()); err == nil && count != fewSleepers {
			err = fmt.Errorf("a page has %d sessions", count)
		}
		return err
	})
}

// backgroundTraffic is the traffic to and from each Redis while there are no calls, in KiB a second.
func backgroundTraffic(crowds [2]*populatedStack) (rates [2]float64, err error) {
	for _, sign := range []float64{-1, 1} {
		if sign > 0 {
			err = errors.Join(err, rpc.Sleep(crowds[0].Ctx, backgroundSpan))
		}
		for i, c := range crowds {
			info, infoErr := c.db.InfoMap(c.Ctx, "stats").Result()
			for _, name := range []string{"total_net_input_bytes", "total_net_output_bytes"} {
				bytes, parseErr := strconv.ParseFloat(info["Stats"][name], 64)
				rates[i], err = rates[i]+sign*bytes/1024/backgroundSpan.Seconds(), errors.Join(err, infoErr, parseErr)
			}
		}
	}
	return rates, err
}

// newPopulatedStack has one suspended session.
func newPopulatedStack(b *rig.Bench) (_ *populatedStack, err error) {
	c := &populatedStack{}
	if c.Bench, err = b.StartStack(stack.Options{Isolation: b.Isolation}); err != nil {
		return nil, err
	}
	db, err := database.Open(c.Config.Redis)
	if err != nil {
		return nil, err
	}
	c.Later(db.Close)
	model, err := c.Create(&v1.CreateSessionRequest{})
	if err != nil {
		return nil, err
	}
	c.db, c.sleepers = db.Redis, []string{model}
	_, err = c.Suspend(model)
	return c, err
}

// grow copies that session's records, once no pruning is scheduled for it any more.
func (c *populatedStack) grow(count int) error {
	model := c.sleepers[0]
	if err := stack.Eventually(c.Ctx, 2*time.Minute, func() error {
		if planned, err := c.db.ZCard(c.Ctx, database.OrgKey("default", "due")).Result(); err != nil || planned > 0 {
			return errors.Join(errors.New("the suspended session still has work planned"), err)
		}
		return nil
	}); err != nil {
		return err
	}
	writes, err := c.writesFor(model)
	for len(c.sleepers) < count && err == nil {
		_, err = c.db.Pipelined(c.Ctx, func(pipe redis.Pipeliner) error {
			for range min(1000, count-len(c.sleepers)) {
				id := ids.Session.New()
				for _, write := range writes {
					args := make([]any, len(write))
					for i, arg := range write {
						args[i] = strings.ReplaceAll(arg, model, id)
					}
					pipe.Do(c.Ctx, args...)
				}
				c.sleepers = append(c.sleepers, id)
			}
			return nil
		})
	}
	return err
}

// writesFor lists the commands that would write a session's own hashes and sorted sets, and
// its entries in the shared ones.
func (c *populatedStack) writesFor(id string) (writes [][]string, _ error) {
	keys, err := c.db.Keys(c.Ctx, database.OrgKey("default", "*")).Result()
	for _, key := range keys {
		switch c.db.Type(c.Ctx, key).Val() {
		case "hash":
			for field, value := range c.db.HGetAll(c.Ctx, key).Val() {
				if strings.Contains(key+field, id) {
					writes = append(writes, []string{"HSET", key, field, value})
				}
			}
		case "zset":
			for _, entry := range c.db.ZRangeWithScores(c.Ctx, key, 0, -1).Val() {
				if member := entry.Member.(string); strings.Contains(key+member, id) {
					writes = append(writes, []string{"ZADD", key, fmt.Sprint(entry.Score), member})
				}
			}
		}
	}
	return writes, err
}
