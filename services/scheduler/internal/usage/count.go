// Package usage measures each organisation's use of processor time, memory and storage.
//
// A node reports cumulative totals for each sandbox. One transaction stores a reading and adds
// its increase to the usage. So a reading that is repeated, late or handled by two schedulers
// counts once, and the next reading makes up for a lost one.
package usage

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	"github.com/coppice/coppice/services/scheduler/internal/perorg"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
	"github.com/coppice/coppice/services/scheduler/internal/store/usagestore"
)

// readingsPerWrite keeps a large report from blocking Redis.
const readingsPerWrite = 256

// Tracker adds up usage. Any number may share a store.
type Tracker struct {
	store  usagestore.Store
	totals *usagestore.Totals
	// maxGap is the longest gap between a sandbox's readings during which its node cannot have
	// been declared lost.
	maxGap time.Duration
}

// NewTracker returns a tracker. Its metrics and stored bytes need the store to be listening.
func NewTracker(db *store.Store, maxGap time.Duration) Tracker {
	records := usagestore.Store{Store: db}
	return Tracker{store: records, totals: records.NewTotals(), maxGap: maxGap}
}

// Count adds a node's readings to the usage.
func (tr Tracker) Count(ctx context.Context, node string, readings []*nodev1.Reading) error {
	byOrganisation := map[string][]*nodev1.Reading{}
	for _, reading := range readings {
		org := reading.GetRef().GetOrganisation()
		byOrganisation[org] = append(byOrganisation[org], reading)
	}
	return perorg.Each(slices.Collect(maps.Keys(byOrganisation)), func(org string) (failures error) {
		hosted, err := tr.store.HasHosted(ctx, org, node)
		if !hosted {
			return err
		}
		for batch := range slices.Chunk(byOrganisation[org], readingsPerWrite) {
			for err = store.ErrConflict; errors.Is(err, store.ErrConflict); {
				err = tr.count(ctx, org, node, batch, time.Now())
			}
			failures = errors.Join(failures, err)
		}
		return failures
	})
}

func (tr Tracker) count(ctx context.Context, org, node string, readings []*nodev1.Reading, now time.Time) error {
	meters, err := tr.store.Meters(ctx, org, node, readings)
	if err != nil {
		return err
	}
	txn, added, seen := tr.store.Begin(org), hourlyUsage{}, map[string]bool{}
	for i, reading := range readings {
		counted := meters[i].Counted
		held := reading.GetHeld().AsDuration() - counted.GetHeld().AsDuration()
		if held <= 0 || counted.GetLast() || seen[meters[i].Key] {
			continue
		}
		seen[meters[i].Key] = true
		txn.AdvanceMeter(meters[i], reading)
		// A lost node may have kept a frozen sandbox while its session ran elsewhere. That
		// time is not charged.
		if held > tr.maxGap {
			id := reading.GetRef().GetSessionId()
			found, err := tr.store.Sessions(ctx, org, []string{id})
			if err != nil {
				return err
			}
			if found[id] == nil || found[id].GetGeneration() > reading.GetRef().GetGeneration() || !state.Owns(node, found[id]) {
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

// hourlyUsage is keyed by the Unix time at which each hour starts.
type hourlyUsage map[int64]amount

// spread distributes usage evenly over the span that ends at end.
func (h hourlyUsage) spread(end time.Time, span time.Duration, used amount) {
	span = min(span, usagestore.Hours.Kept)
	for at := end.Add(-span); at.Before(end); {
		hour := at.Truncate(time.Hour)
		part := min(hour.Add(time.Hour).Sub(at), end.Sub(at))
		share, sum := float64(part)/float64(span), h[hour.Unix()]
		h[hour.Unix()] = amount{sum.cpuSeconds + share*used.cpuSeconds, sum.memoryByteSeconds + share*used.memoryByteSeconds}
		at = at.Add(part)
	}
}
