package store

import (
	"context"
	"time"

	"github.com/coppice/coppice/internal/database"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
)

// receiptsKept is how long a request can be repeated.
const receiptsKept = 24 * time.Hour

// Receipt reads a request's receipt, which is nil if there is none.
func (s *Store) Receipt(ctx context.Context, org, id string) (*recordv1.Receipt, error) {
	receipt := &recordv1.Receipt{}
	if found, err := s.read(ctx, database.OrgKey(org, "receipt", id), "record", receipt); !found || err != nil {
		return nil, err
	}
	return receipt, nil
}

// PutReceipt writes the receipt of a request that must have none yet.
func (t *Txn) PutReceipt(id string, receipt *recordv1.Receipt) {
	t.db.Guard(t.db.Key("receipt", id), "record", "")
	t.db.Do("HSET", t.db.Key("receipt", id), "record", t.db.Encode(receipt))
	t.db.Do("EXPIRE", t.db.Key("receipt", id), int(receiptsKept.Seconds()))
}

// DeleteReceipt withdraws a receipt, so that its request counts as new again.
func (t *Txn) DeleteReceipt(id string) {
	t.db.Do("DEL", t.db.Key("receipt", id))
}
