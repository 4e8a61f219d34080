package store

import (
	"context"
	"time"

	"github.com/coppice/coppice/internal/database"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
)

// receiptTTL is how long a repeated request is recognised.
const receiptTTL = 24 * time.Hour

// Receipt reads a request's receipt, which is nil if there is none.
func (s *Store) Receipt(ctx context.Context, org, id string) (*recordv1.Receipt, error) {
	receipt := &recordv1.Receipt{}
	if found, err := s.read(ctx, database.OrgKey(org, "receipt", id), "record", receipt); !found || err != nil {
		return nil, err
	}
	return receipt, nil
}

// PutReceipt writes a request's receipt. The commit conflicts if the request already has one.
func (t *Txn) PutReceipt(id string, receipt *recordv1.Receipt) {
	t.db.Guard(t.db.Key("receipt", id), "record", "")
	t.db.Do("HSET", t.db.Key("receipt", id), "record", t.db.Encode(receipt))
	t.db.Do("EXPIRE", t.db.Key("receipt", id), int(receiptTTL.Seconds()))
}

// DeleteReceipt removes a receipt, so that a repeat of its request runs again.
func (t *Txn) DeleteReceipt(id string) {
	t.db.Do("DEL", t.db.Key("receipt", id))
}
