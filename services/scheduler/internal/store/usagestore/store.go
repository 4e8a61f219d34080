// Package usagestore keeps in Redis how much CPU time, memory and storage each organisation has used.
package usagestore

import "github.com/coppice/coppice/services/scheduler/internal/store"

// Store extends the scheduler's store with the records of usage.
type Store struct{ *store.Store }

// Txn extends the scheduler's transaction in the same way.
type Txn struct{ *store.Txn }

// Begin starts a transaction.
func (s Store) Begin(org string) Txn { return Txn{s.Store.Begin(org)} }
