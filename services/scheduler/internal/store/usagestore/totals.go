package usagestore

import (
	"context"
	"iter"
	"sync"

	"github.com/redis/go-redis/v9"

	"github.com/coppice/coppice/internal/database"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// Total is what an organisation has used so far, and the resources that it holds now.
type Total struct {
	Usage *coppicev1.Usage
	Held  *coppicev1.Resources
}

// Totals caches every organisation's Total, so that reading them all costs Redis nothing. The
// store's watcher updates an entry when its organisation changes.
type Totals struct{ byOrg sync.Map }

// NewTotals returns a cache that is filled while the store listens.
func (s Store) NewTotals() *Totals {
	totals := &Totals{}
	s.Watcher().AddReader(func(ctx context.Context, pipe redis.Pipeliner, org string) func() {
		usage := pipe.HMGet(ctx, database.OrgKey(org, usageTotal), cpuField, memoryField, storedField)
		held := store.ReadUsed(ctx, pipe, org, "")
		return func() { totals.byOrg.Store(org, Total{parseUsage(org, usage.Val()), held()}) }
	})
	return totals
}

// All yields each organisation's name and total.
func (t *Totals) All() iter.Seq2[string, Total] {
	return func(yield func(string, Total) bool) {
		t.byOrg.Range(func(org, total any) bool { return yield(org.(string), total.(Total)) })
	}
}
