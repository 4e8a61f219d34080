package usagestore

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/database"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// Usage is stored as plain numbers in hashes, so that any number of writers can add to it. The
// keys contain the version of that format.
const (
	usageKeys = "usage:1"
	// usageTotal has the same fields as a period, but for all time. It also has countTimeField.
	usageTotal = usageKeys + ":total"

	cpuField, memoryField, storedField = "cpu_seconds", "memory_byte_seconds", "stored_bytes"
	// countTimeField is the time of the count of stored bytes that last changed storedField.
	countTimeField = "census"

	day = 24 * time.Hour
)

// Calendar divides time into periods. Several periods share a hash, which expires as a whole.
type Calendar struct {
	Period, Kept time.Duration
	// keyLayout is the time layout of a period's hash, and fieldLayout that of its fields' prefix.
	keyLayout, fieldLayout string
}

// Usage is recorded in both calendars.
var (
	Hours = Calendar{time.Hour, 35 * day, "2006-01-02", "15 "}
	Days  = Calendar{day, 400 * day, "2006-01", "02 "}
)

func (c Calendar) location(org string, at time.Time) (key, prefix string) {
	return database.OrgKey(org, usageKeys, at.UTC().Format(c.keyLayout)), at.UTC().Format(c.fieldLayout)
}

func (c Calendar) ttlSeconds() int { return int((c.Kept + day).Seconds()) }

// writeUsage applies a command to a field of the hour, the day and the total.
func (t Txn) writeUsage(at time.Time, command, field string, value any) {
	for _, calendar := range []Calendar{Hours, Days} {
		key, prefix := calendar.location(t.Database().Organisation(), at)
		t.Database().Do(command, key, prefix+field, value)
		t.Database().Do("EXPIRE", key, calendar.ttlSeconds())
	}
	t.Database().Do(command, t.Database().Key(usageTotal), field, value)
}

// AddUsage adds to the hour and the day that contain a time, and to the total.
func (t Txn) AddUsage(at time.Time, cpuSeconds, memoryByteSeconds float64) {
	t.writeUsage(at, "HINCRBYFLOAT", cpuField, cpuSeconds)
	t.writeUsage(at, "HINCRBYFLOAT", memoryField, memoryByteSeconds)
}

// storage is the last change in an organisation's stored bytes.
type storage struct {
	bytes uint64
	// countTime is the stored value of countTimeField, which is empty before the first change.
	countTime string
	since     time.Time
}

func (s Store) storage(ctx context.Context, org string) (storage, error) {
	fields, err := s.Database().Fields(ctx, database.OrgKey(org, usageTotal), storedField, countTimeField)
	if err != nil {
		return storage{}, err
	}
	bytes, _ := strconv.ParseUint(fields[0], 10, 64)
	micros, _ := strconv.ParseInt(fields[1], 10, 64)
	return storage{bytes, fields[1], time.UnixMicro(micros)}, nil
}

// SetStored records a count of stored bytes, unless a later count has been recorded.
//
// Only a change is written, so that an idle organisation costs nothing. The periods since the last
// change are filled in here, and until then by Usage.
func (s Store) SetStored(ctx context.Context, org string, bytes uint64, countTime, now time.Time) error {
	last, err := s.storage(ctx, org)
	if err != nil || last.since.After(countTime) || last.bytes == bytes {
		return err
	}
	txn := s.Begin(org)
	db := txn.Database()
	for _, calendar := range []Calendar{Hours, Days} {
		start := slices.MaxFunc([]time.Time{last.since, now.Add(-calendar.Kept)}, time.Time.Compare)
		for at := start.Truncate(calendar.Period); last.bytes > 0 && at.Before(now); at = at.Add(calendar.Period) {
			key, prefix := calendar.location(org, at)
			db.Do("HSETNX", key, prefix+storedField, last.bytes)
			db.Do("EXPIRE", key, calendar.ttlSeconds())
		}
	}
	db.Guard(db.Key(usageTotal), countTimeField, last.countTime)
	db.Do("HSET", db.Key(usageTotal), countTimeField, countTime.UnixMicro())
	txn.writeUsage(now, "HSET", storedField, bytes)
	if err := txn.Commit(ctx); !errors.Is(err, store.ErrConflict) {
		return err
	}
	return nil
}

// Usage reads the periods from the one that contains start until end. It leaves out those without
// usage.
func (s Store) Usage(ctx context.Context, org string, calendar Calendar, start, end time.Time) (list []*coppicev1.Usage, _ error) {
	last, err := s.storage(ctx, org)
	if err != nil {
		return nil, err
	}
	first := start.Truncate(calendar.Period).Add(-calendar.Period)
	replies, err := database.Get(ctx, func() ([]redis.Cmder, error) {
		return s.Database().Redis.Pipelined(ctx, func(pipe redis.Pipeliner) error {
			for at := first; at.Before(end); at = at.Add(calendar.Period) {
				key, prefix := calendar.location(org, at)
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
		usage := parseUsage(org, values)
		switch {
		case values[2] != nil:
		case last.countTime != "" && at.Add(calendar.Period).After(last.since):
			usage.StoredBytes = last.bytes
		default:
			usage.StoredBytes = stored // It is the same as in the period before.
		}
		usage.StartTime, usage.EndTime, stored = timestamppb.New(at), timestamppb.New(at.Add(calendar.Period)), usage.GetStoredBytes()
		if i > 0 && (usage.GetCpuSeconds() > 0 || usage.GetMemoryByteSeconds() > 0 || stored > 0) {
			list = append(list, usage)
		}
	}
	return list, nil
}

// TotalUsage reads all that an organisation has ever used, and what it has in storage now.
func (s Store) TotalUsage(ctx context.Context, org string) (*coppicev1.Usage, error) {
	values, err := database.Get(ctx, func() ([]any, error) {
		return s.Database().Redis.HMGet(ctx, database.OrgKey(org, usageTotal), cpuField, memoryField, storedField).Result()
	})
	if err != nil {
		return nil, err
	}
	return parseUsage(org, values), nil
}

func parseUsage(org string, values []any) *coppicev1.Usage {
	number := func(value any) float64 {
		text, _ := value.(string)
		parsed, _ := strconv.ParseFloat(text, 64)
		return parsed
	}
	return &coppicev1.Usage{Organisation: org, CpuSeconds: number(values[0]), MemoryByteSeconds: number(values[1]), StoredBytes: uint64(number(values[2]))}
}
