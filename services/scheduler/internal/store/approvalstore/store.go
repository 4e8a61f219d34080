// Package approvalstore keeps approvals, their settings and the messages for webhooks in Redis.
package approvalstore

import "github.com/coppice/coppice/services/scheduler/internal/store"

// Store extends the scheduler's store with the records of approvals.
type Store struct{ *store.Store }

// Txn extends the scheduler's transaction in the same way.
type Txn struct{ *store.Txn }

// Begin starts a transaction.
func (s Store) Begin(org string) Txn { return Txn{s.Store.Begin(org)} }
