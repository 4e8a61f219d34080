// Package idempotency makes requests safe to repeat. The transaction that carries out a request
// also writes a receipt under the request's id, and a repeat is answered from that receipt.
package idempotency

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// Request is a message with a request id.
type Request interface {
	proto.Message
	GetRequestId() string
}

// Key identifies one request of an organisation.
type Key struct {
	Org string
	// ReceiptID is empty if the request has no id, and so gets no receipt.
	ReceiptID   string
	fingerprint []byte
	optimistic  bool
}

// KeyOf returns a request's key.
func KeyOf(org string, request Request) Key {
	if request.GetRequestId() == "" {
		return NoKey(org)
	}
	// gRPC has just decoded the message, so encoding it cannot fail.
	data, _ := proto.MarshalOptions{Deterministic: true}.Marshal(request)
	fingerprint := sha256.Sum256(append([]byte(proto.MessageName(request)), data...))
	return Key{Org: org, ReceiptID: fmt.Sprintf("%x", sha256.Sum256([]byte(request.GetRequestId()))), fingerprint: fingerprint[:]}
}

// NoKey is for a change that needs no receipt.
func NoKey(org string) Key { return Key{Org: org} }

// Stage returns the key of one stage of a request that takes several transactions.
func (k Key) Stage(name string) Key {
	if k.ReceiptID != "" {
		k.ReceiptID += ":" + name
	}
	return k
}

// Optimistic makes Do first assume that the request is new, and let its plan use cached records. The
// commit checks both, which saves reading them. The plan then runs for a repeat too, so it must have
// no effect outside its transaction.
func (k Key) Optimistic() Key {
	k.optimistic = true
	return k
}

// Once writes what plan adds to a transaction, once however often the request is repeated. It
// returns the receipt, in which plan can leave its results.
func Once(ctx context.Context, db *store.Store, org string, request Request, plan func(*store.Txn, *recordv1.Receipt) error) (*recordv1.Receipt, error) {
	return Do(ctx, db, KeyOf(org, request), plan, func(txn *store.Txn) error { return txn.Commit(ctx) })
}

// Do is Once for a caller that commits the transaction itself. After a conflict, plan is called again.
func Do(ctx context.Context, db *store.Store, key Key, plan func(*store.Txn, *recordv1.Receipt) error, commit func(*store.Txn) error) (*recordv1.Receipt, error) {
	for optimistic := key.optimistic; ; optimistic = false {
		if !optimistic {
			if receipt, err := Replay(ctx, db, key); receipt != nil || err != nil {
				return receipt, err
			}
		}
		txn, receipt := db.Begin(key.Org), &recordv1.Receipt{Fingerprint: key.fingerprint}
		txn.Optimistic = optimistic
		if err := plan(txn, receipt); err != nil && optimistic {
			continue // No commit has checked what the plan assumed.
		} else if err != nil {
			// A concurrent repeat of this request may be what caused the error.
			if receipt, _ := Replay(ctx, db, key); receipt != nil {
				return receipt, nil
			}
			return nil, err
		}
		if key.ReceiptID != "" {
			txn.PutReceipt(key.ReceiptID, receipt)
		}
		if err := commit(txn); !errors.Is(err, store.ErrConflict) {
			return receipt, err
		}
	}
}

// Include adds to txn the receipt of an earlier stage that needs no transaction of its own, unless
// an earlier attempt has written it.
func Include(ctx context.Context, db *store.Store, txn *store.Txn, key Key, receipt *recordv1.Receipt) error {
	if !txn.Optimistic {
		if earlier, err := Replay(ctx, db, key); earlier != nil || err != nil {
			return err
		}
	}
	if receipt.Fingerprint = key.fingerprint; key.ReceiptID != "" {
		txn.PutReceipt(key.ReceiptID, receipt)
	}
	return nil
}

// Replay waits for the operations of an earlier attempt at a request, and returns its receipt.
// It returns nil if there was no attempt, or if that failed.
func Replay(ctx context.Context, db *store.Store, key Key) (*recordv1.Receipt, error) {
	if key.ReceiptID == "" {
		return nil, nil
	}
	receipt, err := db.Receipt(ctx, key.Org, key.ReceiptID)
	if receipt == nil {
		return nil, err
	}
	if !bytes.Equal(receipt.GetFingerprint(), key.fingerprint) {
		return nil, status.Error(codes.InvalidArgument, "the request id was used for a different request: give each request an id of its own")
	}
	for _, id := range receipt.GetSessionIds() {
		_, err := db.AwaitSession(ctx, key.Org, id, func(s *store.Session) bool { return s.Record.GetOperation().GetReceiptId() != key.ReceiptID })
		if err != nil && status.Code(err) != codes.NotFound {
			return nil, err
		}
	}
	current, err := db.Receipt(ctx, key.Org, key.ReceiptID)
	if current != nil && !proto.Equal(current, receipt) {
		// That attempt failed, and another caller has begun the next.
		return Replay(ctx, db, key)
	}
	return current, err
}

// IsRepeat reports whether exactly this request has been carried out before.
func IsRepeat(ctx context.Context, db *store.Store, org string, message proto.Message) bool {
	request, ok := message.(Request)
	if !ok || request.GetRequestId() == "" {
		return false
	}
	key := KeyOf(org, request)
	receipt, _ := db.Receipt(ctx, org, key.ReceiptID)
	return receipt != nil && bytes.Equal(receipt.GetFingerprint(), key.fingerprint)
}

// Withdraw deletes the receipt of a failed request, if it has one, so that a repeat starts over.
func Withdraw(txn *store.Txn, receiptID string) {
	if receiptID != "" {
		txn.DeleteReceipt(receiptID)
	}
}
