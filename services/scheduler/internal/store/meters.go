package store

import (
	"context"
	"fmt"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/record"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
)

const (
	// meterKept is how long a node may be away, and come back with a sandbox.
	meterKept = 90 * day
	// lastReadingKept is twice as long as a node tries to deliver one.
	lastReadingKept = 2 * time.Hour
)

// Meter is how far a sandbox's usage has been counted.
type Meter struct {
	// Key tells one sandbox's from another's.
	Key string
	// Counted is nil before its first reading.
	Counted *nodev1.Reading

	data string
}

// Meters reads the meter of each of a node's readings.
func (s *Store) Meters(ctx context.Context, org, node string, readings []*nodev1.Reading) ([]Meter, error) {
	meters := make([]Meter, len(readings))
	replies, err := database.Get(ctx, func() ([]redis.Cmder, error) {
		return s.db.Redis.Pipelined(ctx, func(pipe redis.Pipeliner) error {
			for i, reading := range readings {
				meters[i].Key = database.OrgKey(org, "meter", node, reading.GetRef().GetSessionId(), fmt.Sprint(reading.GetRef().GetGeneration()))
				pipe.HGetAll(ctx, meters[i].Key)
			}
			return nil
		})
	})
	for i, reply := range replies {
		if meters[i].data = reply.(*redis.MapStringStringCmd).Val()["record"]; meters[i].data != "" && err == nil {
			r := &recordv1.Meter{}
			err = record.Unmarshal([]byte(meters[i].data), r)
			meters[i].Counted = r.GetCounted()
		}
	}
	return meters, err
}

// Advance moves a meter on. The commit conflicts if another has done so.
func (t *Txn) Advance(meter Meter, to *nodev1.Reading) {
	kept := meterKept
	if to.GetLast() {
		kept = lastReadingKept
	}
	t.db.Guard(meter.Key, "record", meter.data)
	t.db.Do("HSET", meter.Key, "record", t.db.Encode(&recordv1.Meter{Counted: to}))
	t.db.Do("EXPIRE", meter.Key, int(kept.Seconds()))
}
