package store

import (
	"context"
	"errors"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/database"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Usage is plain numbers in hashes, so that any number of writers can add to it. The
// version of that format is in their keys.
const (
	usageKeys = "usage:1"
	// usageTotal has the same fields as a period, for all time, and censusField.
	usageTotal = usageKeys + ":total"

	cpuField, memoryField, storedField = "cpu_seconds", "memory_byte_seconds", "stored_bytes"
	// censusField is the time of the census that storedField comes from.
	censusField = "census"

	day = 24 * time.Hour
)

// Calendar is a way to cut time into periods. Several share a hash, which expires as a whole.
type Calendar struct {
	Period, Kept time.Duration
	// keyLayout names a period's hash, and fieldLayout begins its fields.
	keyLayout, fieldLayout string
}

// Usage is kept by both.
var (
	Hours = Calendar{time.Hour, 35 * day, "2006-01-02", "15 "}
	Days  = Calendar{day, 400 * day, "2006-01", "02 "}
)

func (c Calendar) place(org string, at time.Time) (key, prefix string) {
	return database.OrgKey(org, usageKeys, at.UTC().Format(c.keyLayout)), at.UTC().Format(c.fieldLayout)
}

// writeUsage applies a command to a field of the hour, the day and the total.
func (t *Txn) writeUsage(at time.Time, command, field string, value any) {
	for _, calendar := range []Calendar{Hours, Days} {
		key, prefix := calendar.place(t.org, at)
		t.db.Do(command, key, prefix+field, value)
		t.db.Do("EXPIRE", key, int((calendar.Kept + day).Seconds()))
	}
	t.db.Do(command, t.db.Key(usageTotal), field, value)
}

// AddUsage adds to the periods that hold a time.
func (t *Txn) AddUsage(at time.Time, cpuSeconds, memoryByteSeconds float64) {
	t.writeUsage(at, "HINCRBYFLOAT", cpuField, cpuSeconds)
	t.writeUsage(at, "HINCRBYFLOAT", memoryField, memoryByteSeconds)
}

// SetStored records what an organisation has in storage now, unless a later census has.
func (s *Store) SetStored(ctx context.Context, org string, bytes uint64, census time.Time) error {
	last, err := s.db.Field(ctx, database.OrgKey(org, usageTotal), censusField)
	if micros, _ := strconv.ParseInt(last, 10, 64); err != nil || micros > census.UnixMicro() || (last == "" && bytes == 0) {
		return err
	}
	txn := s.Begin(org)
	txn.db.Guard(txn.db.Key(usageTotal), censusField, last)
	txn.db.Do("HSET", txn.db.Key(usageTotal), censusField, census.UnixMicro())
	txn.writeUsage(time.Now(), "HSET", storedField, bytes)
	if err := txn.Commit(ctx); !errors.Is(err, ErrConflict) {
		return err
	}
	return nil
}

// Usage reads the periods from the one that holds start until end, and leaves out those
// without any. Where storage was not measured, the period before stands in.
func (s *Store) Usage(ctx context.Context, org string, calendar Calendar, start, end time.Time) (list []*coppicev1.Usage, _ error) {
	first := start.Truncate(calendar.Period).Add(-calendar.Period)
	replies, err := database.Get(ctx, func() ([]redis.Cmder, error) {
		return s.db.Redis.Pipelined(ctx, func(pipe redis.Pipeliner) error {
			for at := first; at.Before(end); at = at.Add(calendar.Period) {
				key, prefix := calendar.place(org, at)
				pipe.HMGet(ctx, key, prefix+cpuField, prefix+memoryField, prefix+storedField)
			}
			return nil
		})
	})
	if err != nil {
		return nil, err
	}
	var stored uint64
	for i, reply := range replies {
		values, at := reply.(*redis.SliceCmd).Val(), first.Add(time.Duration(i)*calendar.Period)
		usage := usageOf(org, values)
		if values[2] == nil {
			usage.StoredBytes = stored
		}
		usage.StartTime, usage.EndTime, stored = timestamppb.New(at), timestamppb.New(at.Add(calendar.Period)), usage.GetStoredBytes()
		if i > 0 && (usage.GetCpuSeconds() > 0 || usage.GetMemoryByteSeconds() > 0 || stored > 0) {
			list = append(list, usage)
		}
	}
	return list, nil
}

// TotalUsage reads all that an organisation has used, and what it has in storage now.
func (s *Store) TotalUsage(ctx context.Context, org string) (*coppicev1.Usage, error) {
	values, err := database.Get(ctx, func() ([]any, error) {
		return s.db.Redis.HMGet(ctx, database.OrgKey(org, usageTotal), cpuField, memoryField, storedField).Result()
	})
	if err != nil {
		return nil, err
	}
	return usageOf(org, values), nil
}

func usageOf(org string, values []any) *coppicev1.Usage {
	number := func(value any) float64 {
		text, _ := value.(string)
		parsed, _ := strconv.ParseFloat(text, 64)
		return parsed
	}
	return &coppicev1.Usage{Organisation: org, CpuSeconds: number(values[0]), MemoryByteSeconds: number(values[1]), StoredBytes: uint64(number(values[2]))}
}
