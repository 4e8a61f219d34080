package store

import (
	"context"
	"time"

	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
)

// receiptsKept is how long a request can be repeated.
const receiptsKept = 24 * time.Hour

// Receipt reads a request's receipt, which is nil if there is none.
func (s *Store) Receipt(ctx context.Context, org, id string) (*recordv1.Receipt, error) {
	receipt := &recordv1.Receipt{}
	if found, err := s.read(ctx, orgKey(org, "receipt", id), "record", receipt); !found || err != nil {
		return nil, err
	}
	return receipt, nil
}

// PutReceipt writes the receipt of a request that must have none yet.
func (t *Txn) PutReceipt(id string, receipt *recordv1.Receipt) {
	t.guard(t.key("receipt", id), "record", "")
	t.do("HSET", t.key("receipt", id), "record", t.encode(receipt))
	t.do("EXPIRE", t.key("receipt", id), int(receiptsKept.Seconds()))
}

// DeleteReceipt withdraws a receipt, so that its request counts as new again.
func (t *Txn) DeleteReceipt(id string) {
	t.do("DEL", t.key("receipt", id))
}
