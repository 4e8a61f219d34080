package usagestore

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
	// meterTTL is how long a node may be away and still come back with a sandbox.
	meterTTL = 90 * day
	// finishedMeterTTL is twice as long as a node tries to deliver a sandbox's last reading.
	finishedMeterTTL = 2 * time.Hour
)

// Meter records how much of a sandbox's usage has been counted.
type Meter struct {
	// Key identifies the sandbox's meter.
	Key string
	// Counted is the newest reading that was counted, or nil before the first.
	Counted *nodev1.Reading

	data string
}

// Meters reads the meter of each of a node's readings.
func (s Store) Meters(ctx context.Context, org, node string, readings []*nodev1.Reading) ([]Meter, error) {
	meters := make([]Meter, len(readings))
	replies, err := database.Get(ctx, func() ([]redis.Cmder, error) {
		return s.Database().Redis.Pipelined(ctx, func(pipe redis.Pipeliner) error {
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

// AdvanceMeter records a reading as counted. The commit conflicts if the meter has changed since
// it was read.
func (t Txn) AdvanceMeter(meter Meter, to *nodev1.Reading) {
	ttl := meterTTL
	if to.GetLast() {
		ttl = finishedMeterTTL
	}
	t.Database().Guard(meter.Key, "record", meter.data)
	t.Database().Do("HSET", meter.Key, "record", t.Database().Encode(&recordv1.Meter{Counted: to}))
	t.Database().Do("EXPIRE", meter.Key, int(ttl.Seconds()))
}
