// Package usage keeps the account of what each organisation uses.
//
// A node reports each sandbox's totals since it was given to its session. What is new in
// a reading is added in the write that notes the reading, so one that is repeated, late or
// taken by two schedulers counts once, and one that is lost is made up for by the next.
package usage

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	"github.com/coppice/coppice/services/scheduler/internal/lifecycle"
	"github.com/coppice/coppice/services/scheduler/internal/perorg"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// perWrite keeps Redis from being held up by one node's report.
const perWrite = 256

// Book is the account. Any number may share a store.
type Book struct {
	Store *store.Store
	// Absence is a gap in a sandbox's readings in which its node may have been lost.
	Absence time.Duration
}

// Count takes in a node's readings.
func (b Book) Count(ctx context.Context, node string, readings []*nodev1.Reading) error {
	byOrganisation := map[string][]*nodev1.Reading{}
	for _, reading := range readings {
		org := reading.GetRef().GetOrganisation()
		byOrganisation[org] = append(byOrganisation[org], reading)
	}
	return perorg.Each(slices.Collect(maps.Keys(byOrganisation)), func(org string) (failures error) {
		hosted, err := b.Store.HasHosted(ctx, org, node)
		if !hosted {
			return err
		}
		for batch := range slices.Chunk(byOrganisation[org], perWrite) {
			for err = store.ErrConflict; errors.Is(err, store.ErrConflict); {
				err = b.count(ctx, org, node, batch, time.Now())
			}
			failures = errors.Join(failures, err)
		}
		return failures
	})
}

func (b Book) count(ctx context.Context, org, node string, readings []*nodev1.Reading, now time.Time) error {
	meters, err := b.Store.Meters(ctx, org, node, readings)
	if err != nil {
		return err
	}
	txn, added, seen := b.Store.Begin(org), hours{}, map[string]bool{}
	for i, reading := range readings {
		counted := meters[i].Counted
		held := reading.GetHeld().AsDuration() - counted.GetHeld().AsDuration()
		if held <= 0 || counted.GetLast() || seen[meters[i].Key] {
			continue
		}
		seen[meters[i].Key] = true
		txn.Advance(meters[i], reading)
		// A node that was lost has kept frozen what has since run elsewhere.
		if held > b.Absence {
			id := reading.GetRef().GetSessionId()
			found, err := b.Store.Sessions(ctx, org, []string{id})
			if err != nil {
				return err
			}
			if found[id] == nil || found[id].GetGeneration() > reading.GetRef().GetGeneration() || !lifecycle.Owns(node, found[id]) {
				continue
			}
		}
		cpu := max(reading.GetCpu().AsDuration()-counted.GetCpu().AsDuration(), 0)
		added.spread(now, held, amount{cpu.Seconds(), held.Seconds() * float64(reading.GetMemoryBytes())})
	}
	for hour, sum := range added {
		txn.AddUsage(time.Unix(hour, 0), sum.cpuSeconds, sum.memoryByteSeconds)
	}
	return txn.Commit(ctx)
}

type amount struct{ cpuSeconds, memoryByteSeconds float64 }

// hours is usage by the Unix time at which its hour began.
type hours map[int64]amount

// spread shares out evenly what was used in the span before end.
func (h hours) spread(end time.Time, span time.Duration, used amount) {
	span = min(span, store.Hours.Kept)
	for at := end.Add(-span); at.Before(end); {
		hour := at.Truncate(time.Hour)
		part := min(hour.Add(time.Hour).Sub(at), end.Sub(at))
		share, sum := float64(part)/float64(span), h[hour.Unix()]
		h[hour.Unix()] = amount{sum.cpuSeconds + share*used.cpuSeconds, sum.memoryByteSeconds + share*used.memoryByteSeconds}
		at = at.Add(part)
	}
}
